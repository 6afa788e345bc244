#!/usr/bin/env bash
# Sets up Windows Python under Wine in a folder: set_up.sh DIR
# DIR/python then runs it, with this checkout's source, the base install, and what the tests need.
# It needs micromamba, and Debian's wine, wine64 and gcc-mingw-w64-x86-64-win32.
set -euo pipefail
mkdir -p "$1" && root=$(realpath "$1") && cd "$(dirname "$0")/../.."
packages=$root/env/Lib/site-packages

micromamba create --quiet --yes --prefix "$root/env" --platform win-64 --channel conda-forge python=3.12
# pip reads markers such as sys_platform as this machine's, so Windows' own needs are named.
.venv/bin/pip install --quiet --no-compile --no-warn-conflicts --target "$packages" --constraint constraints.txt \
    --platform win_amd64 --python-version 3.12 --only-binary=:all: ".[products,view,formats,remote,dask,series,bags]" \
    colorama tzdata hypothesis onnx pypcd4 pytest pytest-xdist scikit-image
rm -r "$packages/pointmill"
echo "Z:$PWD/src" > "$packages/pointmill.pth"

# Wine 8 lacks functions that Python's shutil and _wmi call, and one that Rust's libraries call.
echo "import _winapi; del _winapi.CopyFile2" > "$packages/wine.pth"
# Dask waits for the clock to stand still between calls, as that of Windows does and Wine's does not.
sed -i 's/^if WINDOWS and .*:/if False:/' "$packages/distributed/metrics.py"
rm "$root/env/DLLs/_wmi.pyd"
x86_64-w64-mingw32-gcc -shared -x c - -o "$root/env/bcryptprimitives.dll" -ladvapi32 <<'C'
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) { return RtlGenRandom(data, (ULONG)size); }
C

export WINEPREFIX="$root/wine" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree=;mshtml="
wine winecfg -v win10
cat > "$root/python" <<SH
#!/usr/bin/env bash
set -o pipefail
export WINEPREFIX="$WINEPREFIX" WINEDEBUG=-all WINEDLLOVERRIDES="$WINEDLLOVERRIDES;ucrtbase=n,b;winedbg.exe=d"
export LC_ALL=C.UTF-8  # for the names of files; Python's own default stays that of Windows
wine "$root/env/python.exe" "\$@" < /dev/null 2>&1 | cat  # Wine cannot hand it a file to print to
SH
chmod +x "$root/python"
