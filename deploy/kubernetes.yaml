# Two workers of one detector. Set the image and the config, make the secrets, and apply:
#
#   kubectl create secret generic streamlogit-kafka --from-file=password --from-file=ca.pem
#   kubectl create secret generic streamlogit-api --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: streamlogit
data:
  config.toml: |
    name = "fraud"

    [kafka]
    bootstrap_servers = "kafka:9093"
    events = "transactions"
    labels = "chargebacks"
    flags = "fraud-flags"
    security_protocol = "SASL_SSL"
    tls_ca_file = "/etc/kafka/ca.pem"
    sasl_mechanism = "SCRAM-SHA-512"
    sasl_username = "fraud"
    sasl_password_file = "/etc/kafka/password"

    [events]
    time = "time"
    amount = "amount"

    [features]
    numbers = ["amount"]
    categories = ["country"]
    entities = ["card", "terminal"]

    [labels]
    wait = "30d"
    unlabelled = "negative"

    [server]
    listen = "0.0.0.0:8080"
    token_file = "/etc/api/token"
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: streamlogit
spec:
  serviceName: streamlogit
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: streamlogit
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # On SIGTERM a worker drains and writes a snapshot.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: streamlogit
          # No image is published: build deploy/Dockerfile and push it to your own registry.
          image: registry.example.com/streamlogit:0.1.0
          ports:
            - {name: metrics, containerPort: 9464}
            - {name: api, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # The API stays ready while Kafka is unreachable, because the local model answers.
          readinessProbe:
            httpGet: {path: /readyz, port: api}
            periodSeconds: 5
            timeoutSeconds: 5
          # The service needs a moment to stop routing requests to a terminating pod.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          # No CPU limit: throttling would show as latency.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/streamlogit, readOnly: true}
            - {name: kafka, mountPath: /etc/kafka, readOnly: true}
            - {name: api, mountPath: /etc/api, readOnly: true}
            - {name: state, mountPath: /var/lib/streamlogit}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: streamlogit}
        - name: kafka
          secret: {secretName: streamlogit-kafka, defaultMode: 0440}
        - name: api
          secret: {secretName: streamlogit-api, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: streamlogit
spec:
  clusterIP: None
  # Prometheus has to see a worker most of all when it is not ready.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: streamlogit
  ports:
    - {name: metrics, port: 9464}
---
apiVersion: v1
kind: Service
metadata:
  name: streamlogit-api
spec:
  selector:
    app.kubernetes.io/name: streamlogit
  ports:
    - {name: api, port: 8080}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: streamlogit
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: streamlogit
