apiVersion: 1
providers:
  - name: streamlogit
    type: file
    options:
      path: /etc/dashboards
