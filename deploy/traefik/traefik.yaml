# Traefik in front of an application, asking a Tranche agent about each request.
# Run it in this folder, with TRANCHE_TOKEN in the environment. See docs/proxies.md.
global:
  checkNewVersion: false
  sendAnonymousUsage: false

entryPoints:
  web:
    address: 127.0.0.1:8000

providers:
  file:
    filename: routes.yaml
