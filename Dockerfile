FROM python:3.11-slim AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM python:3.11-slim
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1
COPY requirements.txt /install/
RUN pip install --requirement /install/requirements.txt
COPY --from=wheel /wheel /install
RUN pip install --no-deps /install/*.whl && pip check

# A new volume takes its owner and mode from the directory that it is mounted on.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/agent-reach reach \
    && install --directory --owner reach --group reach --mode 0700 /var/lib/agent-reach /var/lib/agent-reach-secrets
USER 10001:10001
WORKDIR /var/lib/agent-reach
# The first login goes to a file, because a container's output is kept in its log.
ENV REACH_DATA_DIR=/var/lib/agent-reach REACH_LOGIN_PATH=/var/lib/agent-reach/login

EXPOSE 9000
CMD ["agent-reach-relay", "--host", "0.0.0.0", "--port", "9000"]
