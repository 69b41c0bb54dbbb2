# Sourced by scripts/demo, scripts/test and .ci/run: installs the checkout into .venv, and activates that.
# $1 names the extras to install, such as "[test]".
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
[ -x "$root/.venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
export PATH="$root/.venv/bin:$PATH"
stamp="$root/.venv/installed${1:-}"
if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    echo "Installing into $root/.venv" >&2
    python -m pip install --quiet "${TORCH:-torch==2.13.0}"
    python -m pip install --quiet --editable "$root${1:-}"
    # pyctcdecode works with numpy 2, but its package asks for numpy 1.
    [ "${1:-}" != "[test]" ] || python -m pip install --quiet --no-deps pyctcdecode pygtrie
    cp "$root/pyproject.toml" "$stamp"
fi
