#!/usr/bin/env bash
# Checks the Arm kernels under emulation, on an x86 machine with Debian. It does not measure speed.
#
#   scripts/check_arm.sh DIRECTORY
#
# It needs micromamba, pip, and Debian's qemu-user-static and libc6-arm64-cross. An aarch64 Python
# and its packages are installed in DIRECTORY.
set -euo pipefail
root=$(realpath -m "${1:?DIRECTORY is required}")
cd "$(dirname "$0")/.."
version=$(<.python-version)

if [[ ! -d $root/site ]]; then
  micromamba create -qy -p "$root/python" -c conda-forge --platform linux-aarch64 --no-pyc "python=$version" libgomp
  python3 -m pip install -q --target "$root/site" --python-version "$version" --only-binary=:all: \
    --platform=manylinux_2_{17,27,28}_aarch64 -c constraints.txt gguf numba psutil tqdm
fi

# LLVM detects no CPU features under emulation, so NUMBA_CPU_FEATURES lists them.
for features in +dotprod +dotprod,+i8mm; do
  # NumPy's matmul returns incorrect results with emulated SVE.
  NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES=+neon,+fp-armv8,$features NUMBA_CACHE_DIR=$root/kernels \
    PYTHONPATH=src:$root/site LD_LIBRARY_PATH=$root/python/lib \
    qemu-aarch64-static -cpu max,sve=off,sme=off -L /usr/aarch64-linux-gnu \
    "$root/python/bin/python$version" -m tests.support.other_processors native
done
