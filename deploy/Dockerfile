# From the repository's root: docker build -f deploy/Dockerfile -t laneway:0.1.0 .
# Another base needs Python 3.11 or later with venv, useradd, and libstdc++ for grpcio.
ARG BASE=python:3.11.14-slim

FROM ${BASE} AS build
COPY . /src
RUN python -m venv /opt/laneway \
 && /opt/laneway/bin/pip install --no-cache-dir -c /src/constraints.txt \
    '/src[azure,bedrock,kubernetes,otel,postgres,vertex]'

FROM ${BASE}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/laneway laneway \
 && install -d -o 10001 -g 10001 /var/lib/laneway
COPY --from=build /opt/laneway /opt/laneway
ENV PATH=/opt/laneway/bin:$PATH PYTHONDONTWRITEBYTECODE=1
# A number, because Kubernetes cannot tell from a name that it is not root.
USER 10001:10001
# The default `state` is under it. Only this and /tmp need to be writable.
WORKDIR /var/lib/laneway
EXPOSE 50051 8080 9464
ENTRYPOINT ["laneway"]
CMD ["serve", "--config", "/etc/laneway/laneway.yaml"]
