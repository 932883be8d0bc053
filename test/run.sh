#!/usr/bin/env bash
# Run the tests and doctests, installing what they need first. No GPU is needed.
#
# Usage: test/run.sh [--lane main|k2|zipformer|slurm] [PYTEST ARGUMENT...]
#   main       (default) the active environment if it has torch, else .venv
#   k2         .venv-k2, 3.7 GB: Python 3.9, torch 1.13 and real k2. Also runs the library's
#              tests, on the oldest versions that it supports.
#   zipformer  .venv-zipformer, 5.5 GB: the real Zipformer, ScaledAdam and Eden
#   slurm      as main, and root: installs Debian's SLURM, and runs a private one on loopback
#
# A skip fails the lane unless test/skips.py allows it, as it does where these are not set:
#   ICEFALL_ROOT            a checkout of k2-fsa/icefall
#   ICEFALL_STABILITY_DATA  a folder of real speech and logs (see docs/architecture.md)
set -euo pipefail
cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."

lane=main
case ${1-} in
  -h | --help) sed -n '2,/^set /s/^# \{0,1\}//p' test/run.sh; exit ;;
  --lane) lane=${2-}; shift $(($# > 1 ? 2 : 1)) ;;
  --lane=*) lane=${1#*=}; shift ;;
esac

python39() {
  local candidate
  for candidate in python3.9 "$(pyenv whence --path python3.9 2>/dev/null | tail -n 1)" \
    "$(uv python find 3.9 2>/dev/null)"; do
    if "$candidate" -c '' 2>/dev/null; then echo "$candidate"; return; fi
  done
  echo "The k2 lane needs Python 3.9, for the one k2 wheel on PyPI." \
    "Install it with pyenv, uv or conda, and run this again." >&2
  return 2
}

lane_environment() { # PYTHON
  local venv=.venv-$lane wanted=test/requirements-$lane.txt
  if ! cmp -s "$wanted" "$venv/installed.txt"; then
    "$1" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check -r "$wanted"
    cp "$wanted" "$venv/installed.txt"
  fi
  PYTHON=$PWD/$venv/bin/python
  export PATH=$PWD/$venv/bin:$PATH PYTHONPATH=$PWD
}

case $lane in
  main)
    # shellcheck source=egs/env.sh
    . egs/env.sh dev
    select=(-m "not k2 and not zipformer and not slurm") ;;
  slurm)
    # shellcheck source=egs/env.sh
    . egs/env.sh dev
    PATH=$(dirname -- "$PYTHON"):$PATH
    export PATH PYTHONPATH=$PWD
    select=(-m slurm -n 0 test/slurm) ;;
  k2)
    interpreter=$(python39)
    lane_environment "$interpreter"
    select=(-m "k2 or library") ;;
  zipformer)
    lane_environment python3
    select=(-m zipformer) ;;
  *) echo "There is no lane '$lane'; choose main, k2, zipformer or slurm." >&2; exit 2 ;;
esac

TEST_LANE=$lane OMP_NUM_THREADS=1 exec "$PYTHON" -m pytest -q -n auto --maxprocesses 4 --dist worksteal "${select[@]}" "$@"
