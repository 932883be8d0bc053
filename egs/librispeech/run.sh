#!/usr/bin/env bash
# Train and decode a speech recogniser with the guard on. Running it again continues.
#
# Usage: run.sh [FLAG...]
#   With no corpus it is a demo on a few minutes of synthetic speech.
#
#   --corpus-dir DIR      Kaldi data dirs, lhotse manifests, or a tree in the corpus's layout
#   --corpus NAME         download mini-librispeech, librispeech-100, librispeech-960 or thchs30
#   --work-dir DIR        where everything is written (default: work/ beside run.sh)
#   --model ds2|zipformer
#   --finetune-ckpt FILE  start from an exported model
#   --num-epochs N, --base-lr X, --world-size N
#   --stage N, --stop-stage N
#                         1 prepare, 2 check the data, 3 train, 4 decode, 5 report, 6 export
#   --vocab-size N, --speed-perturb 0|1, --musan-dir DIR, --allow-commands
#                         see `icefall-stability prepare --help`
#   --epoch N, --avg N    see `icefall-stability decode --help`
#
# Any other flag goes to `icefall-stability train`. What you leave out is fitted to the corpus.
set -euo pipefail

here=$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")" && pwd)
work_dir=$here/work exp_dir='' stage=1 stop_stage=6 model='' pretrained='' loss='' corpus=''
prepare_flags=() train_flags=() decode_flags=()

fail() { echo "run.sh: $*" >&2; exit 2; }

while (($#)); do
  flag=$1
  shift
  if [[ $flag == --*=* ]]; then set -- "${flag#*=}" "$@"; flag=${flag%%=*}; fi
  case $flag in
    -h | --help) sed -n '2,/^set /s/^# \{0,1\}//p' "${BASH_SOURCE[0]}"; exit ;;
    --work-dir | --exp-dir | --stage | --stop-stage | --corpus | --corpus-dir | --layout | \
      --vocab-size | --speed-perturb | --musan-dir | --epoch | --avg | --model | --loss | \
      --overfit | --finetune-ckpt)
      [[ -n ${1-} && $1 != --* ]] || fail "$flag needs a value. See --help."
      value=$1
      shift ;;
    --allow-commands)
      prepare_flags+=("$flag")
      if [[ -n ${1-} && $1 != --* ]]; then prepare_flags+=("$1"); shift; fi
      continue ;;
    *) train_flags+=("$flag"); continue ;;
  esac
  case $flag in
    --work-dir) work_dir=$value ;;
    --exp-dir) exp_dir=$value ;;
    --stage) stage=$value ;;
    --stop-stage) stop_stage=$value ;;
    --corpus | --corpus-dir) corpus=$value; prepare_flags+=("$flag" "$value") ;;
    --epoch | --avg) decode_flags+=("$flag" "$value") ;;
    --model) model=$value; train_flags+=("$flag" "$value") ;;
    --loss) loss=$value; train_flags+=("$flag" "$value") ;;
    --finetune-ckpt) pretrained=$value; train_flags+=("$flag" "$value") ;;
    --overfit) stop_stage=3; train_flags+=("$flag" "$value") ;;
    *) prepare_flags+=("$flag" "$value") ;;
  esac
done
[[ $stage =~ ^-?[0-9]+$ && $stop_stage =~ ^-?[0-9]+$ ]] || fail "a stage is a number from 1 to 6."
exp_dir=${exp_dir:-$work_dir/exp}
dirs=(--work-dir "$work_dir" --exp-dir "$exp_dir")
# The model decides the environment, so a run that has begun is asked before any install.
for checkpoint in "$exp_dir"/epoch-*.pt "$exp_dir"/checkpoint-*.pt; do
  [ -f "$checkpoint" ] || continue
  began=$(sed -n 's/^  "model_type": "\(.*\)",$/\1/p' "$exp_dir"/log/log-train-* | tail -n 1) || true
  model=${model:-$began}
  [[ $model == "${began:-$model}" ]] ||
    fail "$exp_dir began with --model $began. For $model, give a new --work-dir or --exp-dir."
  break
done
[[ $pretrained -ef $exp_dir/pretrained.pt ]] &&
  fail "stage 6 would overwrite $pretrained. Give a new --work-dir or --exp-dir to fine-tune it."
# Only a Zipformer has weights of this name.
if [[ -z $model && -f $pretrained ]] && grep -qF encoder_embed -- "$pretrained"; then
  model=zipformer
fi

extras=recipe subsampling=4 check_loss=ctc
if [[ $corpus == synthetic || (-z $corpus && ! -f $work_dir/data/corpus.json) ]]; then
  command -v espeak-ng >/dev/null || extras=demo
fi
[[ $model == zipformer ]] && extras+=,zipformer subsampling=zipformer
[[ $loss == pruned-rnnt ]] && check_loss=rnnt
# shellcheck source=egs/env.sh
. "$here/../env.sh" "$extras"

run() { "$PYTHON" -m icefall_stability "$@"; }
# A scheduler's signal is passed on, and the shell waits while the run is saved.
run_until_signalled() {
  (trap - INT && exec "$PYTHON" -m icefall_stability "$@") &
  local child=$!
  trap 'kill -TERM $child 2>/dev/null || :' TERM
  trap 'kill -USR1 $child 2>/dev/null || :' USR1
  while kill -0 $child 2>/dev/null; do wait $child || :; done
  trap - TERM USR1
  wait $child
}
begin() { ((stage <= $1 && $1 <= stop_stage)) && echo "$(date '+%F %T') Stage $1: $2"; }

# A mistyped flag stops the run here, not after hours of preparation.
run train --check-flags ${train_flags[@]+"${train_flags[@]}"}

# Also from a later stage, a corpus that is named must be this work dir's, or be added to it.
if begin 1 "Prepare manifests, features and tokens" || [[ -n $corpus && $stage -gt 1 ]]; then
  run prepare --work-dir "$work_dir" ${prepare_flags[@]+"${prepare_flags[@]}"}
fi

if begin 2 "Check the data"; then
  run check-data "$work_dir"/data/fbank/cuts_*.jsonl.gz --bpe-model "$work_dir/data/lang/bpe.model" \
    --subsampling "$subsampling" --loss "$check_loss" || {
    (($? == 1)) || exit 2
    echo "Going on: training leaves out the cuts that it cannot learn from."
  }
fi

status=0
if begin 3 "Train"; then
  run_until_signalled train "${dirs[@]}" ${train_flags[@]+"${train_flags[@]}"} || status=$?
  ((status <= 1)) || exit $status
fi

if ((status == 0)) && begin 4 "Decode"; then
  run decode "${dirs[@]}" ${decode_flags[@]+"${decode_flags[@]}"}
fi

# A run that has failed needs its report most.
if [[ $status == 0 || -d $exp_dir/log ]] && begin 5 "Report"; then
  run doctor "$exp_dir" --html "$exp_dir/report.html" || (($? == 1))
fi

exported=''
if ((status == 0)) && begin 6 "Export"; then
  exported=$exp_dir/pretrained.pt
  run export "${dirs[@]}" --output "$exported" ${decode_flags[@]+"${decode_flags[@]}"}
fi

if grep -qs '^  "source": "synthetic"' "$work_dir/data/corpus.json"; then
  echo
  echo "This was a demo on synthetic speech from espeak-ng. For real speech, run again with"
  echo "a new --work-dir, and with --corpus-dir DIR or a --corpus to download (see --help)."
fi
if [[ -n $exported ]]; then
  echo
  echo "The model is $exported, which needs no other file. To transcribe audio with it, run:"
  printf '  PYTHONPATH=%q %q -m icefall_stability transcribe %q AUDIO...\n' \
    "${here%/egs/*}" "$PYTHON" "$(readlink -f -- "$exported")"
fi
exit $status
