# Sourced by the launchers. Sets `arguments` to theirs, with `--` before the script or module.
# Without that, torchrun takes some of a script's flags, such as --log, for short forms of its own.
if [ $# -eq 0 ] || [ "$1" = --help ] || [ "$1" = -h ]; then
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&2
  exit 2
fi
arguments=()
while [ $# -gt 0 ]; do
  case $1 in
    --) break ;;
    -m | --module | --no-python) set -- "$1" -- "${@:2}" ;;
    -*) ;;
    *.py) set -- -- "$@" && break ;;
  esac
  arguments+=("$1")
  shift
done
arguments+=("$@")
