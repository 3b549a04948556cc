# Three Raft coordinators and one region's agents. docs/install.md lists the secrets to create first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tranche
resources: [policies.yaml, coordinator.yaml, agent.yaml]
images:
  # Point this at where you pushed the Dockerfile's image.
  - {name: tranche, newName: tranche, newTag: latest}
