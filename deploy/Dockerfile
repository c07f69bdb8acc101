# From the repository's root:
#   docker build -f deploy/Dockerfile -t corral:cpu .
#   docker build -f deploy/Dockerfile -t corral:cuda --build-arg TORCH=cuda .
# torch's CUDA wheels bring their own libraries, so both images have the same base.
FROM python:3.12-slim-bookworm
# Xvfb and Mesa let scenes with cameras render without a screen. KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        libgl1 libgl1-mesa-dri libglu1-mesa libxcursor1 libxi6 libxinerama1 libxrandr2 libxss1 \
        libxxf86vm1 wget xvfb \
    && rm -rf /var/lib/apt/lists/*
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/corral/constraints.txt
COPY constraints.txt /opt/corral/

ARG TORCH=cpu
RUN case "$TORCH" in \
        cpu) pip install "$(grep '^torch==' "$PIP_CONSTRAINT")" --no-deps \
            --index-url https://download.pytorch.org/whl/cpu ;; \
        cuda) pip install torch ;; \
        *) echo "TORCH must be cpu or cuda." >&2; exit 1 ;; \
    esac
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

COPY pyproject.toml README.md /opt/corral/
COPY corral /opt/corral/corral
COPY trainer_service /opt/corral/trainer_service
COPY workers /opt/corral/workers
COPY deploy/with-display deploy/terminate-learner /usr/local/bin/
# Without that file in its home, Ray asks the clouds' metadata addresses where it runs.
RUN pip install '/opt/corral[cluster,gym]' \
    && useradd --create-home --uid 1000 corral \
    && echo '{}' > /home/corral/ray_bootstrap_config.yaml \
    && install --directory --owner corral /work /work/results \
    && install --directory --mode 1777 /tmp/.X11-unix
ENV PIP_CONSTRAINT= RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled DISPLAY=:99
USER 1000
WORKDIR /work
EXPOSE 7600
ENTRYPOINT ["with-display"]
CMD ["corral", "--help"]
