# Two replicas on a GPU each, with a shared registry. See docs/deployment.md for the image and the two secrets.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cnnreg
spec:
  replicas: 2
  strategy:
    # A new replica would wait for a GPU that an old one still holds.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: cnnreg}
  template:
    metadata:
      labels: {app: cnnreg}
    spec:
      enableServiceLinks: false # they would set CNNREG_* variables, which are the command's options
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40 # 5 before the stop, and up to 30 to drain
      securityContext: {runAsNonRoot: true, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: cnnreg
          image: cnnreg
          args:
            - serve
            - resnet50
            - --device=cuda
            - --listen=0.0.0.0:50051
            - --http=0.0.0.0:8000
            - --metrics=0.0.0.0:9464
            - --tls-cert=/secrets/service/cert.pem
            - --tls-key=/secrets/service/key.pem
            - --token-file=/secrets/service/token
          envFrom:
            - secretRef: {name: cnnreg-registry}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: https, containerPort: 8000}
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /health/live, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /health/live, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health/ready, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 5} # until the Service has stopped sending new connections
          resources:
            requests: {cpu: "8", memory: 8Gi}
            limits: {nvidia.com/gpu: "1", memory: 16Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: secrets, mountPath: /secrets/service, readOnly: true}
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: secrets, secret: {secretName: cnnreg-service}}
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: cnnreg
spec:
  selector: {app: cnnreg}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: https, port: 8000, targetPort: https}
