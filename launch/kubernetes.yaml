# Two nodes of eight GPUs. Set the image, which holds this checkout with cpattn installed, and the volume claim.
#   kubectl apply -f launch/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: cpattn
spec:
  clusterIP: None # only names for the pods
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: cpattn
---
# The ranks trust whoever can reach them, so only they may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cpattn
spec:
  podSelector:
    matchLabels:
      batch.kubernetes.io/job-name: cpattn
  ingress:
    - from:
        - podSelector:
            matchLabels:
              batch.kubernetes.io/job-name: cpattn
---
apiVersion: batch/v1
kind: Job
metadata:
  name: cpattn
spec:
  completionMode: Indexed
  completions: 2 # the nodes; keep `parallelism` and NNODES equal to it
  parallelism: 2
  backoffLimit: 12 # a failure ends every pod, and all come back from the last checkpoint
  template:
    spec:
      subdomain: cpattn
      restartPolicy: Never
      terminationGracePeriodSeconds: 150
      containers:
        - name: ranks
          image: YOUR_IMAGE
          command: [launch/multinode.sh]
          args: [examples/train.py, --checkpoint-dir, /checkpoints/run]
          env:
            - name: NNODES
              value: "2"
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: MASTER_ADDR
              value: cpattn-0.cpattn
            - name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT # seconds to save after SIGTERM
              value: "120"
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - { name: checkpoints, mountPath: /checkpoints }
            - { name: shm, mountPath: /dev/shm } # NCCL needs more than a container's 64 MB
      volumes:
        - name: checkpoints
          persistentVolumeClaim:
            claimName: YOUR_READ_WRITE_MANY_CLAIM
        - name: shm
          emptyDir: { medium: Memory }
