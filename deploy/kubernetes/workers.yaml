# No replicas here: autoscaler.yaml decides, and applying this again must not undo that.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollpool-workers
spec:
  selector:
    matchLabels: { app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/component: worker }
    spec:
      # SIGTERM starts the drain: --grace, and 8 s for teardowns. What is left is handed back.
      terminationGracePeriodSeconds: 135
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: rollpool
          args:
            - rollpool
            - worker
            - --broker=tcp://rollpool-broker:7420
            - --workers=4 # Keep the CPU request and the autoscaler's target equal to this.
            - --grace=120
            - --http=0.0.0.0:8080
          env:
            - { name: ROLLPOOL_KEY, value: /srv/rollpool/worker-key/worker.key }
          envFrom:
            - secretRef: { name: rollpool-model-keys, optional: true } # Such as OPENAI_API_KEY.
          ports:
            - { name: http, containerPort: 8080 }
          # These ask the supervisor alone, so that a broker's restart restarts no worker.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 6
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 6
            failureThreshold: 6
          resources:
            requests: { cpu: "4", memory: 16Gi }
            limits: { memory: 16Gi } # The workers share out this limit.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: key, mountPath: /srv/rollpool/worker-key, readOnly: true }
      volumes:
        - name: key
          secret:
            secretName: rollpool-worker
            defaultMode: 288 # 0440
            items: [{ key: worker.key, path: worker.key }]
