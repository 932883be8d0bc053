#!/usr/bin/env bash
# The stages and flags of ../librispeech/run.sh, for Mandarin: THCHS-30's layout, characters, CER.
set -euo pipefail

here=$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")" && pwd)
exec "$BASH" "$here/../librispeech/run.sh" --layout thchs30 --work-dir "$here/work" "$@"
