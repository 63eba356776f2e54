# Deployments of the flows, for `prefect deploy --all`. The worker's environment must have tensordrift installed.
# Give every path as an absolute one: a worker runs each flow in a temporary folder, and then deletes it.
name: tensordrift
pull: []

deployments:
  - name: compare
    description: Compare two dumps, and name the first faulty op.
    entrypoint: tensordrift.flows.compare.compare
    work_pool: {name: tensordrift}
