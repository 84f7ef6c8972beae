# One run on a cluster that exists only for it. Change the image, the two URLs and the targets.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: megamorph
spec:
  job:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &pod-security
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: client
          image: &image registry.example.org/megamorph:0.2.0
          # Exit status 1 means that some scans failed, which does not fail the job.
          command: [sh, -c, 'megamorph "$@" --scheduler "$DASK_SCHEDULER_ADDRESS" || [ $? -eq 1 ]', sh]
          args: [run, "s3://bucket/participants.tsv", "s3://bucket/study.zarr", --target, age, --site, site]
          env:
            # The operator starts this pod without waiting for the scheduler, whose image may take minutes to pull.
            - name: DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT
              value: 1800s
          envFrom: &credentials
            - secretRef: {name: megamorph-storage}
          resources:
            requests: {cpu: "2", memory: 8Gi}
          securityContext: &container-security
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
  cluster:
    spec:
      scheduler:
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler, --no-dashboard]
              env:
                # The operator scales the workers through this API.
                - name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES
                  value: "['distributed.http.scheduler.api', 'distributed.http.health']"
              ports:
                - {name: tcp-comm, containerPort: 8786}
                - {name: http-dashboard, containerPort: 8787}
              readinessProbe:
                httpGet: {port: http-dashboard, path: /health}
              resources:
                requests: {cpu: "1", memory: 2Gi}
              securityContext: *container-security
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: megamorph
            dask.org/component: scheduler
          ports:
            - {name: tcp-comm, port: 8786, targetPort: tcp-comm}
            - {name: http-dashboard, port: 8787, targetPort: http-dashboard}
      worker:
        replicas: 1
        spec:
          automountServiceAccountToken: false
          securityContext: *pod-security
          containers:
            - name: worker
              image: *image
              # Without --memory-limit, Dask divides the container's memory by the number of the node's cores.
              args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, 2GiB,
                     --no-dashboard, --dashboard-address, "127.0.0.1:0"]
              envFrom: *credentials
              resources:
                # The worker's limit, and room for the nanny process that enforces it.
                requests: {cpu: "1", memory: 2304Mi}
                limits: {memory: 2304Mi}
              securityContext: *container-security
---
apiVersion: kubernetes.dask.org/v1
kind: DaskAutoscaler
metadata:
  name: megamorph
spec:
  cluster: megamorph
  minimum: 0
  maximum: 200
---
# Whoever reaches a scheduler or a worker can run code there, so only the cluster's own pods and the operator may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: megamorph
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: megamorph}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: megamorph}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
