# A suite for `tensordrift nightly` and `tensordrift serve`; docs/nightly.md explains it. Paths resolve against this
# file. As it stands it runs the repository's sample, which has a fault.

jobs:
  - name: sample
    # Where dumps appear. Of the paths that match, the one finished last is taken.
    target: ../data/sample/target*
    golden: ../data/sample/golden
    labels: {precision: bfloat16}

  # - name: gpt-bf16
  #   command: python capture.py "$TENSORDRIFT_DUMP"    # makes the dump, in a new folder of `target`
  #   timeout_minutes: 60
  #   target: /data/dumps/gpt/*
  #   golden: /data/goldens/gpt

  # - name: llama-npu
  #   target: /data/dumps/llama/2*
  #   done: DONE                  # a dump counts once this file is in it
  #   golden: /data/goldens/llama
  #   steps: [0, 1]
  #   mapping: llama-names.yaml
  #   noise_nights: 3             # the first three passing nights measure the noise
  #   settings: {resources: {workers: 8}}

# How many jobs may be under way at once.
# parallel: 2

# Apprise addresses, which hear of a new failure and of a recovery. ${NAME} is read from the environment.
notify:
  # - ${SLACK_WEBHOOK}

# Remove these jobs' nights after so many days. Baselines stay.
# keep_days: 90
