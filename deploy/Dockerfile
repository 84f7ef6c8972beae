# From the repository's root: docker build --file deploy/Dockerfile --tag megamorph .
FROM python:3.14-slim-trixie AS build
COPY . /source
RUN python -m venv /opt/megamorph \
    && /opt/megamorph/bin/pip install --no-cache-dir --only-binary :all: --constraint /source/constraints.txt "/source[dicom]"

FROM python:3.14-slim-trixie
COPY --from=build /opt/megamorph /opt/megamorph
COPY --chmod=755 deploy/aws-batch/job.sh /usr/local/bin/megamorph-job
ENV PATH=/opt/megamorph/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/megamorph \
    MPLCONFIGDIR=/tmp/matplotlib \
    OMP_NUM_THREADS=1 \
    OPENBLAS_NUM_THREADS=1
# Compiled for this machine's processor. On another kind, whichever user runs the container compiles again.
RUN useradd --create-home --uid 1000 megamorph \
    && python -c "import megamorph.anatomy; megamorph.anatomy.warm_up()" \
    && chmod -R a+rwX "$NUMBA_CACHE_DIR"
USER 1000
WORKDIR /home/megamorph
CMD ["megamorph", "--help"]
