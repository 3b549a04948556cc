http:
  routers:
    api:
      rule: PathPrefix(`/api/`)
      middlewares: [tranche-add-token, tranche-api, tranche-drop-token]
      service: application
    visitors:
      rule: PathPrefix(`/`)
      middlewares: [tranche-add-token, tranche-visitors, tranche-drop-token]
      service: application

  middlewares:
    # authRequestHeaders lists all that the agent gets of the request. Traefik adds X-Forwarded-For.
    tranche-api:
      forwardAuth:
        address: http://127.0.0.1:7411/auth?policy=api&policy=monthly&key_header=X-Api-Key
        authRequestHeaders: [Tranche-Token, X-Api-Key]
        trustForwardHeader: false
    tranche-visitors:
      forwardAuth:
        address: http://127.0.0.1:7411/auth?policy=visitors
        authRequestHeaders: [Tranche-Token]
        trustForwardHeader: false

    # forwardAuth cannot add a header. So the token goes on the request before it,
    # and must come off again before the application sees it.
    tranche-add-token:
      headers:
        customRequestHeaders:
          Tranche-Token: '{{ env "TRANCHE_TOKEN" }}'
    tranche-drop-token:
      headers:
        customRequestHeaders:
          Tranche-Token: ""

  services:
    application:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
