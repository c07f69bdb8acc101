# A learner and two workers on one machine. PROJECT holds config.yaml, its demos and build/.
#   export CORRAL_TOKEN=$(openssl rand -hex 32) PROJECT=/path/to/project
#   docker compose -f deploy/compose.yaml up --build
# For a GPU, also export TORCH=cuda, and give the learner `gpus: all` and --torch-device cuda.
name: corral

x-corral: &corral
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      TORCH: ${TORCH:-cpu}
  platform: linux/amd64 # Unity's Linux builds are x86-64.
  init: true
  restart: on-failure
  working_dir: /project
  environment:
    CORRAL_TOKEN: ${CORRAL_TOKEN:?Set CORRAL_TOKEN to a secret of your choice}

services:
  learner:
    <<: *corral
    command: >-
      corral learner config.yaml --listen 0.0.0.0:7600
      --results-dir /work/results --run-id ${RUN_ID:-first} --auto-resume
    ports:
      - 127.0.0.1:7600:7600
    stop_grace_period: 5m # to save
    volumes:
      - ${PROJECT:?Set PROJECT to the folder of config.yaml}:/project:ro
      - results:/work/results

  worker:
    <<: *corral
    command: corral worker --learner learner:7600 --env build/Game.x86_64 --num-envs 4
    deploy:
      replicas: 2
    volumes:
      - ${PROJECT}:/project:ro

volumes:
  results:
