#!/usr/bin/env bash
# Runs the commands under Wine and on Linux, and compares their token ids. It does not measure speed.
#
#   scripts/check_windows.sh [CACHE_DIRECTORY]
#
# It needs an x86-64 machine with micromamba, Debian's wine, wine64 and binutils, and the .venv that
# `make test` creates. CACHE_DIRECTORY gets a Python for Windows, its packages, the models and the
# compiled kernels. The default is ~/.cache/tokentiming/windows.
set -euo pipefail
cache=$(realpath -m "${1:-${XDG_CACHE_HOME:-$HOME/.cache}/tokentiming/windows}")
cd "$(dirname "$0")/.."
version=$(<.python-version)
python_directory=$cache/python-$version
site_directory=$cache/site-$(cat .python-version pyproject.toml constraints.txt | sha256sum | head -c 8)

if [[ ! -f $python_directory/python.exe ]]; then
  micromamba create -qy -p "$python_directory" -c conda-forge --platform win-64 --no-pyc "python=$version"
fi

if [[ ! -d $site_directory ]]; then
  # pip evaluates environment markers for Linux, so it would omit colorama.
  .venv/bin/python -m pip install -q --target "$site_directory" --python-version "$version" \
    --platform win_amd64 --only-binary=:all: --no-compile -c constraints.txt ".[serve]" colorama
fi

# tokenizers imports ProcessPrng, which Wine 8 lacks. This DLL forwards it to RtlGenRandom.
printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$cache/prng.def"
ld -m i386pep --shared --entry 0 -o "$python_directory/bcryptprimitives.dll" "$cache/prng.def"
# Python's platform module calls WMI, which does not work under Wine 8.
echo 'import sys; sys.modules["_wmi"] = None' >"$site_directory/sitecustomize.py"

# NumPy needs functions that Wine's C runtime lacks, so Python's own ucrtbase.dll is preferred.
export WINEPREFIX=$cache/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree,mshtml=;ucrtbase=n,b'
trap 'wineserver --kill || true' EXIT # only the processes of this WINEPREFIX
[[ -d $WINEPREFIX ]] || wine winecfg -v win10

PYTHONPATH=src .venv/bin/python -m tests.support.windows_comparison \
  "$cache" "$python_directory/python.exe" "$site_directory"
