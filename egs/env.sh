# shellcheck shell=bash
# Usage: . egs/env.sh EXTRAS     (such as demo, or demo,zipformer)
#
# Sets $PYTHON to an interpreter that has icefall_stability with those extras:
#   1. The active `python` or `python3`, if it has torch. What it lacks is added with its torch,
#      torchaudio, k2, lhotse and numpy held at their versions, so pip fails rather than change one.
#   2. Otherwise a virtual environment in the checkout: .venv, or .venv-zipformer, since the
#      zipformer package needs an older torch.

_env_root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)

_env_has() { # PYTHON MODULE...
  "$1" -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' \
    "${@:2}" 2>/dev/null
}

_env_lacks() { # PYTHON EXTRAS: prints the requirements that are not installed
  "$1" - "$_env_root/setup.cfg" "$2" <<'EOF'
import configparser, importlib.metadata as installed, re, sys

setup = configparser.ConfigParser()
setup.read(sys.argv[1])
lists = [setup["options.extras_require"][extra] for extra in sys.argv[2].split(",")]
for line in sorted(set("\n".join([setup["options"]["install_requires"], *lists]).splitlines())):
    try:
        line and installed.version(re.match(r"[\w.-]+", line)[0])
    except installed.PackageNotFoundError:
        print(line)
EOF
}

_env_pins() { # PYTHON
  "$1" - <<'EOF'
import importlib.metadata as installed

for name in ("torch", "torchaudio", "k2", "lhotse", "numpy"):
    try:
        print(f"{name}=={installed.version(name)}")
    except installed.PackageNotFoundError:
        pass
EOF
}

_env_create() { # FOLDER
  [ -f "$1/.complete" ] && return
  echo "Making a virtual environment in $1" >&2
  python3 -c 'import sys; sys.exit(sys.version_info < (3, 9))' && python3 -m venv "$1" || {
    echo "That needs python3, 3.9 or later, with its venv module (Debian: python3-venv)." >&2
    return 1
  }
  touch "$1/.complete"
}

_env_torch() { # PYTHON: with no GPU, try to avoid the several GB of a CUDA build
  if _env_has "$1" torch || command -v nvidia-smi >/dev/null; then return; fi
  local pip=("$1" -m pip install --disable-pip-version-check) tested=torch==2.13.0
  # PyTorch's own index has the CPU builds. A user's own index, if any, is the only one asked.
  if [[ ! $("$1" -m pip config list) =~ index|find-links ]]; then
    "${pip[@]}" --retries 0 --timeout 10 --index-url https://download.pytorch.org/whl/cpu \
      "$tested" && return
  fi
  "${pip[@]}" "$tested" || echo "Going on with whichever torch pip finds." >&2
}

_env_set_up() { # EXTRAS
  local candidate venv=$_env_root/.venv lacking pins status=0
  [[ $1 == *zipformer* ]] && venv+=-zipformer
  PYTHON=
  for candidate in python python3; do
    if [ -z "$PYTHON" ] && _env_has "$candidate" torch; then PYTHON=$(command -v "$candidate"); fi
  done
  if [ -z "$PYTHON" ]; then
    _env_create "$venv" || return
    PYTHON=$venv/bin/python
    [[ $1 == *zipformer* ]] || _env_torch "$PYTHON" >&2
    if [ ! -x "$venv/bin/icefall-stability" ]; then
      "$PYTHON" -m pip install --disable-pip-version-check -q --no-deps -e "$_env_root" >&2 || return
    fi
    echo "For the icefall-stability command, run: . $(printf %q "$venv/bin/activate")" >&2
  fi

  # The checkout runs in place, so a user's environment gains only the requirements.
  export PYTHON PYTHONPATH=$_env_root${PYTHONPATH:+:$PYTHONPATH}
  lacking=$(_env_lacks "$PYTHON" "$1") || return
  [ -z "$lacking" ] && return
  echo "Installing, once, for $PYTHON: ${lacking//$'\n'/ }" >&2
  pins=$(mktemp)
  _env_pins "$PYTHON" >"$pins"
  "$PYTHON" -m pip install --disable-pip-version-check -q -c "$pins" -r <(echo "$lacking") >&2 || {
    status=2
    echo "pip could not add those beside: $(xargs <"$pins"). If it is the network, run again." \
      "If it is a conflict or a permission, activate an environment without torch:" \
      "this script then makes its own, $venv." >&2
  }
  rm -f "$pins"
  return $status
}

_env_set_up "${1:?name the extras to install, such as demo}"
