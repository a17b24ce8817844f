# docker build --target operator -t ddpjob-operator .
# docker build --target trainer -t ddpjob-trainer .
ARG OPERATOR_BASE=python:3.11-slim
ARG TRAINER_BASE=python:3.11-slim

FROM ${OPERATOR_BASE} AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY operator operator
COPY trainer trainer
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

# Changes only when the dependencies do, so that the layers that install them are reused.
FROM ${OPERATOR_BASE} AS requirements
COPY pyproject.toml constraints.txt /requirements/
RUN cd /requirements && python -c "import tomllib; \
print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > requirements.txt \
 && rm pyproject.toml

FROM ${OPERATOR_BASE} AS operator
COPY --from=requirements /requirements /opt/ddpjob
RUN pip install --no-cache-dir -c /opt/ddpjob/constraints.txt -r /opt/ddpjob/requirements.txt
COPY --from=wheel /wheel /opt/ddpjob
RUN pip install --no-cache-dir --no-deps /opt/ddpjob/*.whl
# A name for a user who is not in /etc/passwd.
ENV USER=ddpjob PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 8080 9464
ENTRYPOINT ["python", "-m", "ddpjob_operator.cluster"]

FROM ${TRAINER_BASE} AS trainer
# Without libibverbs NCCL falls back to TCP, and says nothing. torch.compile needs a compiler.
RUN if command -v apt-get >/dev/null; then apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends g++ ibverbs-providers libibverbs1 >/dev/null \
 && rm -rf /var/lib/apt/lists/*; fi
COPY --from=requirements /requirements /opt/ddpjob
# On Linux, the torch that pip installs is the CUDA build, with NCCL.
RUN python -c "import torch" 2>/dev/null || pip install --no-cache-dir -c /opt/ddpjob/constraints.txt torch numpy
RUN pip install --no-cache-dir -c /opt/ddpjob/constraints.txt -r /opt/ddpjob/requirements.txt
COPY --from=wheel /wheel /opt/ddpjob
RUN pip install --no-cache-dir --no-deps /opt/ddpjob/*.whl \
 && mkdir -p /workspace /output && chmod 1777 /workspace /output
# GKE mounts the driver there, and leaves it to the image to look.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENV USER=ddpjob HOME=/tmp NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    DDPJOB_METRICS_HOST=0.0.0.0 DDPJOB_DEFAULT_MODULE=ddpjob.examples.linear_regression
USER 65532:65532
WORKDIR /workspace
EXPOSE 9464
ENTRYPOINT ["ddpjob", "run", "--output-dir", "/output"]
CMD []
