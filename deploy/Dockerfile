# Untested: no Docker engine has built it. docs/serving.md has the commands.
FROM python:3.14-slim

# For a GPU: tensorrt,serve or rtx,serve. The CUDA libraries come with the extra, and the driver from the host.
ARG EXTRAS=openvino,serve
COPY pyproject.toml README.md /source/
COPY trtship /source/trtship
RUN pip install --no-cache-dir "/source[${EXTRAS}]" && useradd --create-home trtship

USER trtship
EXPOSE 8000
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:8000'); c.request('GET', '/ready'); exit(c.getresponse().status != 200)"]
# The server requires TRTSHIP_TOKEN, because 0.0.0.0 is not a loopback address.
ENTRYPOINT ["trtship", "serve", "--host", "0.0.0.0"]
CMD ["/models/model.bundle"]
