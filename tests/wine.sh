#!/bin/bash
# Runs Windows Python under Wine, with corral's Windows wheels and no network but loopback:
#   tests/wine.sh -m pytest tests/workers
# It needs root on an x86-64 Debian, mmdebstrap and micromamba. The first call installs for minutes.
set -euo pipefail
repository=$(realpath "$(dirname "$0")/..")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/corral-windows
export WINEPREFIX=$cache/prefix WINESERVER=/usr/lib/wine/wineserver64 WINEDEBUG=-all
drive=$WINEPREFIX/drive_c

# Debian 13's Wine 10 needs that release's libraries, so its /usr is mounted over this machine's.
wine() (
    # Wine's C runtime lacks functions that NumPy calls, and its kernel a call of torch's OpenMP.
    export WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml,winedbg.exe,winemenubuilder.exe='
    WINEDLLOVERRIDES+=';mountmgr.sys=' # Every stat would ask it for a volume, which doubles imports.
    export KMP_AFFINITY=disabled LC_ALL=C.UTF-8 PYTHONPYCACHEPREFIX='C:\bytecode'
    unset DISPLAY PYTHONDONTWRITEBYTECODE
    unshare --net --mount sh -c '
        ip link set lo up && mount --bind "$0" /usr || exit
        /usr/lib/wine/wine64 "$@"
        status=$?
        "$WINESERVER" --kill
        exit $status' "$cache/debian/usr" "$@" </dev/null
)

install_wine() {
    rm -rf "$cache/debian"
    mmdebstrap --quiet --variant=extract --include=wine64,libc-bin trixie "$cache/debian"
    # Unpacking runs no install scripts. libwine's would copy zlib, and mark it as Wine's own.
    local usr=$cache/debian/usr
    local zlib=$usr/lib/x86_64-linux-gnu/wine/x86_64-windows/zlib1.dll
    cp "$usr/x86_64-w64-mingw32/lib/zlib1.dll" "$zlib"
    { printf 'Wine builtin DLL'; head -c 16 /dev/zero; } |
        dd of="$zlib" bs=1 seek=64 conv=notrunc status=none
}

install_python() {
    rm -rf "$WINEPREFIX"
    wine wineboot --init
    micromamba create --yes --quiet --root-prefix "$cache/mamba" --prefix "$drive/python" \
        --channel conda-forge --platform win-64 python=3.12 ucrt vc14_runtime
    rm -rf "${drive:?}"/python/{lib,bin} # micromamba's Linux layout, whose lib would hide Lib
    wine 'C:\python\python.exe' -m venv --without-pip 'C:\venv'
    python3 -m venv "$cache/uv"
    "$cache/uv/bin/pip" install --quiet uv
}

# pip would choose dependencies by this system's markers. uv chooses by the target's.
install_packages() {
    "$cache/uv/bin/uv" pip install --quiet --python "$cache/uv/bin/python" --python-version 3.12 \
        --python-platform windows --only-binary :all: --target "$drive/venv/Lib/site-packages" \
        --constraint "$repository/constraints.txt" --requirement "$repository/pyproject.toml" \
        --extra dev editables pip
    wine 'C:\venv\Scripts\python.exe' -m pip --isolated install --quiet --no-index --no-deps \
        --no-build-isolation --editable "Z:$repository"
}

# Runs a step, unless it has already succeeded with the same inputs.
once() {
    if [ "$(cat "$cache/$1.done" 2>/dev/null)" != "done $2" ]; then
        "$1"
        echo "done $2" >"$cache/$1.done"
    fi
}

mkdir -p "$cache"
once install_wine ''
once install_python ''
once install_packages "$(cksum "$repository"/{pyproject.toml,constraints.txt})"
wine 'C:\venv\Scripts\python.exe' "$@"
