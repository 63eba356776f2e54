# Deployments of the flows, for `prefect deploy --all` in this folder. The worker's environment must have tensordrift
# installed. Give every path as an absolute one: a worker runs each flow in a temporary folder, and then deletes it.
name: tensordrift
build:
  - prefect.deployments.steps.run_shell_script: {id: here, script: pwd, stream_output: false}
pull: []

deployments:
  - name: nightly
    description: Compare the newest dump of each job in a suite with its golden.
    entrypoint: tensordrift.flows.nightly.nightly
    parameters:
      suite: "{{ here.stdout }}/conf/nightly.yaml"
      store: "{{ here.stdout }}/data/store"
    schedules:
      - {cron: "0 2 * * *", timezone: UTC, slug: nightly}
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
    work_pool: {name: tensordrift}

  - name: compare
    description: Compare two dumps, and name the first faulty op.
    entrypoint: tensordrift.flows.compare.compare
    parameters: &store
      store: "{{ here.stdout }}/data/store"
    work_pool: {name: tensordrift}

  - name: check
    description: Check one dump with no golden.
    entrypoint: tensordrift.flows.check.check
    parameters: *store
    work_pool: {name: tensordrift}

  - name: checkpoint
    description: Check the keys and the weights of a checkpoint against another.
    entrypoint: tensordrift.flows.checkpoint.checkpoint
    parameters: *store
    work_pool: {name: tensordrift}

  - name: convert
    description: Write every tensor of a dump as a plain file.
    entrypoint: tensordrift.flows.convert.convert
    work_pool: {name: tensordrift}

  - name: merge
    description: Put the ranks of a run side by side, or merge the runs of several hosts.
    entrypoint: tensordrift.flows.merge.merge
    parameters: *store
    work_pool: {name: tensordrift}
