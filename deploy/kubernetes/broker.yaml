apiVersion: v1
kind: Service
metadata:
  name: rollpool-broker
spec:
  selector: { app.kubernetes.io/component: broker }
  ports:
    - { name: pool, port: 7420, targetPort: pool }
    - { name: http, port: 8080, targetPort: http }
---
# A StatefulSet starts no second broker while the first may still be running.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: rollpool-broker
spec:
  serviceName: rollpool-broker
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/component: broker }
  template:
    metadata:
      labels: { app.kubernetes.io/component: broker }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: broker
          image: rollpool
          args: [rollpool, broker, "--bind=tcp://0.0.0.0:7420", --state=state, "--http=0.0.0.0:8080"]
          env:
            - { name: ROLLPOOL_KEY, value: /srv/rollpool/key/pool.key }
            - name: ROLLPOOL_HTTP_TOKEN
              valueFrom:
                secretKeyRef: { name: rollpool-broker, key: http-token }
          ports:
            - { name: pool, containerPort: 7420 }
            - { name: http, containerPort: 8080 }
          startupProbe: # The journal is read, and its lock waited for, before anything answers.
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 6
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 6
            failureThreshold: 6
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: key, mountPath: /srv/rollpool/key, readOnly: true }
            - { name: state, mountPath: /srv/rollpool/state }
      volumes:
        - name: key
          secret:
            secretName: rollpool-broker
            defaultMode: 288 # 0440
            items: [{ key: pool.key, path: pool.key }]
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 20Gi }
