#!/bin/sh
# One Batch job: `megamorph-job SHARDS COMMAND...`. In an array job, the command gets this child's shard.
shards=$1
shift
if [ -n "${AWS_BATCH_JOB_ARRAY_INDEX:-}" ]; then
    set -- "$@" --shard "$AWS_BATCH_JOB_ARRAY_INDEX/$shards"
fi
if [ "${AWS_BATCH_JOB_ATTEMPT:-1}" -gt 1 ]; then
    sleep 120 # The lease of the interrupted attempt expires in this time.
fi
# Exit status 1 means that some scans failed. The others are done, so the later stages should run.
megamorph "$@" || [ $? -eq 1 ]
