#!/bin/sh
# Stands in for nvcc. Its "cubin" is its version and the source, so a test can tell whose kernel it was given.
# It logs each compile in $FAKE_NVCC_STATE/compiles, and does not finish while $FAKE_NVCC_STATE/hold exists.
version=${FAKE_NVCC_VERSION:-13.0.1}
if [ "$1" = --version ]; then
    echo "Cuda compilation tools, release ${version%.*}, V$version"
    exit
fi
name=$(sed -n 's/^void \([a-z_0-9]*\)(.*/\1/p' kernel.cu)
echo "$name $$ $*" >>"$FAKE_NVCC_STATE/compiles"
while [ -e "$FAKE_NVCC_STATE/hold" ]; do sleep 0.02; done
if [ "$name" = broken ]; then
    echo 'kernel.cu(1): error: the compiler objects' >&2
    exit 2
fi
echo "    ${FAKE_NVCC_STACK:-0} bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" >&2
{ echo "$version"; cat kernel.cu; } >kernel.cubin
