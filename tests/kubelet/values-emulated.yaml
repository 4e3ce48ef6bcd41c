# Emulated cores are slow. With jobs they carry one operator, and the store runs on the host.
operator: {replicas: 1}
store:
  external:
    endpoints: ["https://10.200.0.1:12379", "https://10.200.0.1:22379", "https://10.200.0.1:32379"]
    existingSecret: store
  # For the one test that runs it, with no job.
  bundled:
    persistence: {enabled: false}
    image: {repository: localhost/etcd, tag: base, pullPolicy: Never}
    config: {heartbeat-interval: 500, election-timeout: 5000}
