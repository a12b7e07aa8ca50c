#!/usr/bin/env bash
# Build a Windows test lane on Debian x86_64: conda-forge's Windows CPython and
# PyPI's Windows wheels, run by Debian's Wine.
#
#   windows.sh TARGET     build (safe to repeat; finished steps are skipped)
#   TARGET/python ARGS    run the Windows interpreter
#   TARGET/stop           end every Windows process of this lane
#
# Needs micromamba, python3 with pip, and root if Wine is not installed yet.
# Settings: WIN_PYTHON (3.12), WIN_TORCH (2.13.0), WIN_EXTRA (more requirements).
set -euo pipefail

[ $# -eq 1 ] || { echo "usage: $0 TARGET" >&2; exit 2; }
[ "$(uname -m)" = x86_64 ] || { echo "$0: needs an x86_64 machine" >&2; exit 1; }
command -v micromamba >/dev/null || { echo "$0: needs micromamba on PATH" >&2; exit 1; }
mkdir -p "$1"
T=$(cd "$1" && pwd -P)
# Only ever build in an empty folder or an earlier lane: steps below delete things.
if [ ! -d "$T/.lane" ] && [ -n "$(ls -A "$T")" ]; then
    echo "$0: $T is not empty and is not a lane" >&2; exit 1
fi
mkdir -p "$T/.lane" "$T/home"

PYVER=${WIN_PYTHON:-3.12}
read -r -a EXTRA <<<"${WIN_EXTRA:-}"
PACKAGES=("torch==${WIN_TORCH:-2.13.0}" numpy ipython ipykernel nbclient nbformat
          cloudpickle pytest h5py lmdb netCDF4 psutil pip "${EXTRA[@]}")
SITE=$T/py/Lib/site-packages

is_done() { [ "$(cat "$T/.lane/$1" 2>/dev/null)" = "$2" ]; }
mark_done() { echo "$2" >"$T/.lane/$1"; }
say() { echo "[${SECONDS}s] $*"; }

if ! { command -v wine && command -v wineserver && command -v ld; } >/dev/null; then
    say "installing Wine"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends wine wine64 binutils >/dev/null
fi

cat >"$T/env.sh" <<'END'
# Sourced by the wrappers, with T set to the lane's folder.
export WINEPREFIX=$T/prefix WINEARCH=win64 WINEDEBUG=${WINEDEBUG:--all} HOME=$T/home
export WINEPATH="Z:${T//\//\\}\\py"
# mscoree, mshtml: no Mono or Gecko download.  winemenubuilder: no desktop files.
# winedbg: a crash ends the process instead of starting a debugger.
# wbemprox: under Wine 8 the WMI query in platform.py aborts; without WMI it falls back.
# ucrtbase: Microsoft's C runtime (conda-forge's ucrt); Wine 8's lacks what numpy 2 calls.
export WINEDLLOVERRIDES='mscoree,mshtml,winemenubuilder.exe,winedbg.exe,wbemprox=;ucrtbase=n,b'
# torch's OpenMP runtime otherwise aborts in GetNumaNodeProcessorMaskEx.
export KMP_AFFINITY=disabled
# Without cached bytecode every spawned worker compiles torch again.
unset DISPLAY WAYLAND_DISPLAY PYTHONHOME PYTHONDONTWRITEBYTECODE
END

cat >"$T/python" <<'END'
#!/usr/bin/env bash
T=$(dirname "$(readlink -f "$0")")
. "$T/env.sh"
# Start Wine's background processes apart from our streams, which they would
# hold open. They end by themselves 30 s after the last program.
{ wineserver -p30; wine cmd /c exit; } </dev/null >/dev/null 2>&1
# Python dies at start-up ("WinError 6") if it inherits a regular Unix file as
# a standard stream, so relay those through pipes.
relays=()
if [ -f /dev/stdin ]; then exec < <(cat); fi
if [ -f /dev/stdout ] && [ /dev/stdout -ef /dev/stderr ]; then
    exec > >(cat) 2>&1; relays+=($!)
else
    if [ -f /dev/stderr ]; then exec 2> >(cat >&2); relays+=($!); fi
    if [ -f /dev/stdout ]; then exec > >(cat); relays+=($!); fi
fi
[ ${#relays[@]} -gt 0 ] || exec wine "$T/py/python.exe" "$@"
wine "$T/py/python.exe" "$@"
status=$?
exec >&- 2>&-
# A console host that Wine has left running holds the pipes open until the lane is stopped.
for relay in "${relays[@]}"; do timeout 5 tail --pid="$relay" -s 0.05 -f /dev/null; done
exit $status
END

cat >"$T/stop" <<'END'
#!/usr/bin/env bash
T=$(dirname "$(readlink -f "$0")")
. "$T/env.sh"
[ -d "$WINEPREFIX" ] || exit 0
wineserver -k
wineserver -w
END
chmod +x "$T/python" "$T/stop"

if ! is_done python "$PYVER"; then
    say "installing Windows CPython $PYVER"
    "$T/stop"
    rm -rf "$T/py" "$T/.lane/python" "$T/.lane/wheels"
    MAMBA_ROOT_PREFIX=$T/cache/mamba micromamba create -q -y -p "$T/py" \
        --platform win-64 --override-channels -c conda-forge "python=$PYVER" ucrt
    # micromamba puts noarch packages in Unix places, and lib/ would clash with Lib/.
    rm -rf "$T/py/lib" "$T/py/bin"
    mark_done python "$PYVER"
fi

if ! is_done wheels "${PACKAGES[*]}"; then
    say "installing Windows wheels"
    # uv, because pip's --platform still evaluates environment markers for Linux.
    UV=$(command -v uv) || {
        python3 -m pip install -q --root-user-action=ignore --upgrade --target "$T/cache/tools" uv
        UV=$T/cache/tools/bin/uv
    }
    "$UV" pip install -q --cache-dir "$T/cache/uv" --python python3 --no-python-downloads \
        --python-platform x86_64-pc-windows-msvc --python-version "$PYVER" \
        --only-binary :all: --target "$SITE" "${PACKAGES[@]}"
    mark_done wheels "${PACKAGES[*]}"
fi
rm -rf "$T/cache"

# The lane's only change to Python itself.
echo 'import _wine_getppid' >"$SITE/_wine_getppid.pth"
cat >"$SITE/_wine_getppid.py" <<'END'
"""From 3.12, os.getppid() can call PssCaptureSnapshot, which aborts under Wine 8.

Every DataLoader worker calls os.getppid(), so ask ntdll for the same number.
"""
import os
import sys


def getppid():
    import ctypes

    info = (ctypes.c_size_t * 6)()  # PROCESS_BASIC_INFORMATION
    status = ctypes.WinDLL("ntdll").NtQueryInformationProcess(
        ctypes.c_void_p(-1), 0, info, ctypes.sizeof(info), None
    )
    if status:
        raise OSError(f"NtQueryInformationProcess failed: {status & 0xFFFFFFFF:#x}")
    return info[5]


if sys.version_info >= (3, 12):
    os.getppid = getppid
END

if ! is_done prefix win10; then
    say "creating the Wine prefix"
    (
        . "$T/env.sh"
        wine wineboot -i && wine winecfg -v win10 && wineserver -w
    ) </dev/null >"$T/.lane/wineboot.log" 2>&1 || { cat "$T/.lane/wineboot.log" >&2; exit 1; }
    mark_done prefix win10
fi

# Wheels built with current Rust (rpds, needed by nbformat) import ProcessPrng from
# a DLL that Wine 8 lacks. Link one that forwards to the older system generator.
PRNG=$T/prefix/drive_c/windows/system32/bcryptprimitives.dll
if [ ! -e "$PRNG" ]; then
    printf '%s\n' 'LIBRARY bcryptprimitives.dll' EXPORTS \
        'ProcessPrng = advapi32.SystemFunction036' >"$T/.lane/prng.def"
    ld -m i386pep --shared -e 0 -o "$PRNG" "$T/.lane/prng.def"
fi

say "checking (this also caches bytecode)"
timeout 300 "$T/python" - <<'END'
import sys
import h5py, ipykernel.kernelapp, IPython, lmdb, nbclient, netCDF4, numpy, psutil, pytest, torch

loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1, timeout=120)
del sys.modules["__main__"].__file__  # "<stdin>": a worker would try to run it
assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
print(sys.platform, sys.version.split()[0], "torch", torch.__version__, "numpy", numpy.__version__)
END
say "ready: $T/python"
