"""The shell interpreter against Bash: both must give a stub, `launch`, the same words."""

import re
import shutil
import subprocess

import pytest

from simflow.training.launch.shell.interpreter import Script
from simflow.training.launch.shell.state import is_known

BASH = shutil.which("bash")
pytestmark = pytest.mark.skipif(BASH is None, reason="needs Bash")

# A script a line, where an indented line goes on with the script above it.
FOLLOWED = r"""
launch a 'b c' "d e" f\ g '' "" a'b'"c"
launch "a\"b" 'a\b' "a\b" a\\b "\$A" '$A' "it's" $ "$" a#b # comment
launch $'a\tb' $'a\nb' $'it\'s' $'a\\nb'
launch $"a b"
launch $(echo a b) "`echo c  d`" "$(printf '%s-%d\n' a 1 b 2)" $(expr 7 \* 3 / 2)
launch "$(echo -e 'a\tb')"
A=$(cat <<END
    x $((1 + 1))
    END
    ); launch "$A"
f() { echo -n a; echo b >&2; echo c 2>/dev/null; }; launch $(f) $(f > /dev/null)
echo 'a.a a' > t; echo 'b a' >> t; launch "$(sed 's/a/x/' t)" "$(sed -e s,a,x/,g -e 's/^b.*/y/' <t)"
echo 'a.a aba' | tee t | sed 's/a.a/1/g; s/ 1$/\/2/' > u; sed -i 's|a\.a|3|g' t; launch $(cat u t)
{ echo 1; echo 2; } > t; cp t u; echo 3 > t; launch $(cat u)
echo 'launch $1' > job; bash job a; echo launch b | sh; bash <<< 'launch c'
export A=1; B=2; bash -s -- x <<END
    launch \$A $B \${B:-3} \$1
    END
launch a \
    b "c\
    d"
A='x  y'; launch $A "$A" a${A}b "a${A}b"
A=' x '; launch a${A}b $A$A ""$A""
A=; launch $A "$A" x$A ''$A
A='"x y" z'; launch $A
A='x y'; B=$A; C=a\ b; launch "$B" "$C"
A=1; A+=2; B=3 C=$B; launch $A $C
A=1; A=2 launch $A; launch $A
A=; B=b; launch ${A:-1} ${A-2} ${B:-3} ${C-4} ${C:-${D:-5}}
A=; B=b; launch ${A:+1} ${A+2} ${B:+3 4} ${C+5} "${C:+6}"
launch ${A:=1 2} "$A" "${B=3}" $B
launch ${A:-"x y"} ${A:-x y} "${A:-x y}" "${A:-'x'}" ${A:-'x y'}
launch "${A:-}" ${A:-} x
A=a; launch ${A:?missing} ${#A}
A=dir/run.7b.pt; launch ${A#*.} ${A##*.} ${A%.*} ${A%%.*} ${A#x} ${A##*/}
A='a*b'; P='a*'; launch "${A#"$P"}" "${A##$P}" "${A#a\*}"
A=a7b; launch ${A%[0-9]b} ${A#[!0-9]} ${A#[^0-9]}
A=a,b,c; launch ${A/,/-} ${A//,/ } "${A//,}" ${A/x/y}
A=a/b/c; launch ${A//\//_} ${A/b/x/y}
A=a/b; S=/; launch ${A/$S/-} ${A/"a/"/c}
A=abcdef; launch ${A:2} ${A:1:3} ${A: -2} ${A:1:-1} ${A:(-3):2} ${A::2}
A=abc; launch "${A: -5}" "${A:5}"
A=qWen; launch ${A^} ${A^^} ${A,} ${A,,}
N=V; V=6; launch ${!N} ${!N:-7}
A=(a 'b c' ''); launch "${A[@]}" ${A[@]} "${A[*]}" $A ${A[1]} ${#A[@]} ${#A[1]}
A=(); launch "${A[@]}" x "${A[*]}" ${#A[@]}
A=(a b); launch "x${A[@]}y" "${A[@]/a/c}" "${A[@]^}"
A=(a b c d); launch ${A[-1]} ${A[1+1]} "${A[@]:1:2}" "${A[@]: -1}" ${!A[@]}
A=(a); A+=(b c); A[1]=x; A+=y; launch "${A[@]}"
A[2]=c; A[0]=a; launch "${A[@]}" ${!A[@]}
A=([3]=a b); A+=(c); launch "${A[@]}" ${!A[@]} ${A[-1]}
A=(a b c); unset 'A[1]'; launch "${A[@]}"
A=(a b c); unset 'A[0]'; A+=(d); launch "${A[@]}"
A=(a b); A=("${A[@]}" c); B='x y'; C=($B "$B"); launch "${A[@]}" "${C[@]}"
A=(
    --tp 2  # comment
    --name='a b'
    ); launch "${A[@]}"
A=(a); launch ${A[@]+"${A[@]}"} ${B[@]+"${B[@]}"} "${B[@]:-x}"
declare -A T=([7b]=32 ['13 b']=40); K=7b; T[x]=1; launch ${T[$K]} ${T[13 b]} ${#T[@]}
declare -A T=(a 1 b 2); launch ${T[b]}
declare -a A=(1 2); declare -n R=A; launch ${R[1]}
A=1; declare -n R=A; A=2; launch $R
A=1; declare -n R=A; R=2; launch $A
declare -i N=2*3; launch $N
declare -i N=1; N+=2; launch $N; N=2*4; launch $N
declare -u A=abc; declare -l B=ABC; launch $A $B
readonly A=1; export B=2 C; typeset D="x y"; launch $A $B "$D"
A=1; unset A; launch ${A-gone}
A=1; unset -f A; launch $A
f() { launch a; }; unset -f f; f; launch b
launch $((1 + 2 * 3)) $(((1 + 2) * 3)) $((2 ** 3 ** 2)) $((-2 ** 2)) $[7 - 2 - 1]
launch $((7 / 2)) $((-7 / 2)) $((-7 % 3)) $((7 % -3))
launch $((1 << 4)) $((6 & 3 | 8 ^ 1)) $((~5)) $((!5)) $((3 > 2)) $((2 ** 63))
launch $((0x10)) $((010)) $((10#010)) $((10#08))
A=2; B=A+1; launch $((A * B)) $((A * $B)) $((A > 1 ? 5 : 6))
A=1; launch $((A++)) $((++A)) $((A += 4, A * 2)) $A
A=(4 5); I=1; launch $((A[I] + A[0])) $((${#A[@]} - 1))
A=3; launch $((5 - -A)) $((+A))
let A=2*3 'B = A + 1'; launch $A $B
A=; launch $((A + 1))
if ((2 > 3)); then launch a; elif ((1)); then launch b; else launch c; fi
true && A=a || A=b; false && B=c || B=d; ! false && launch $A $B
A=10; [ $A -gt 9 ] && launch a; [[ $A -lt 9 ]] || launch b; test $A = 10 && launch c
A=; [ -z "$A" ] && launch a; [ -n "$A" ] || launch b; [ -n $A ] && launch c
[ a = a -a b != b ] || launch a; [ a = b -o ! b = c ] && launch b
[ 010 -eq 10 ] && launch a; [[ 010 -eq 8 ]] && launch b
A=1; [ A -eq 1 ] || launch a; [[ A -eq 1 ]] && launch b
A=llama-7b; [[ $A == llama* ]] && launch a; [[ $A == "llama*" ]] || launch b
A=ab; [[ $A =~ b && ! ( $A == c || -z $A ) ]] && launch a
A=-a; [[ $A == -a ]] && launch a; [ x = -o ] || launch b
A=1; [[ -v A ]] && launch a; [[ -v B ]] || launch b
B=1 true; [[ -v B ]] || launch a
case 7b in 13b) launch a;; 7b|8b) launch b;; *) launch c;; esac
case x.sh in "*.sh") launch a;; (*.s?) launch b;; esac
case a in a) launch a;& b) launch b;; c) launch c;; esac
case a in a) launch a;;& b) launch b;; *) launch c;; esac
case 7 in [[:digit:]]) launch a;; *) launch b;; esac
case 7 in [^0-9]) launch a;; *) launch b;; esac
for i in a 'b c' ''; do launch "$i"; done; launch "$i"
L='a b'; for i in $L "$L"; do launch "$i"; done
for i in {1..3} {a,b}; do launch $i; done
for i in {3..1} {08..10}; do launch $i; done
for i in {0..8..4} x{1,2}; do launch $i; done
for i in '{1..2}' "{a,b}"; do launch $i; done
N=2; for i in {1..$N}; do launch $i; done
launch a{1,2} {1..3} '{a,b}' {} {a}
A=(x{1,2}); B={1,2}; launch ${#A[@]} $B
for ((i = 0; i < 5; i += 2)); do launch $i; done; launch $i
for ((i = 0; i < 5; i++)); do ((i == 2)) && break; done; launch $i
for i in 1 2 3 4; do [ $i = 2 ] && continue; [ $i = 4 ] && break; launch $i; done
for i in 1 2; do for j in 1 2; do launch $i$j; break 2; done; done
for i in 1 2; do for j in 1 2; do launch $i$j; continue 2; done; launch x; done
i=0; while [ $i -lt 2 ]; do launch $i; i=$((i + 1)); done
i=0; until ((i > 3)); do let i++; done; launch $i
set -- a 'b c'; launch $# "$@" $@ "$*" $2 "${@:2}" "x$@y"
set -- a b c; shift; launch $1; shift 2; launch $#
set -- a b; shift 3; launch $#
set a b; launch $2
set -- --tp 2 --fast
    while (($#)); do case $1 in --tp) T=$2; shift 2;; *) shift;; esac; done; launch $T
f() { launch "$@" $#; }; f a 'b c'; f
function f { A=$1; return; A=x; }; f 1; launch $A
A=1; f() { local A=2; g; }; g() { launch $A; A=3; }; f; launch $A
A=1; f() { local A; launch ${A:-empty}; }; f
A=1; f() { local A=$A; A+=2; launch $A; }; f; launch $A
A=1; f() { declare A=2; declare -g B=3; }; f; launch $A $B
A=1; f() { local 'A=2'; }; f; launch $A
A=1; B=1; export A=2 B=$A; launch $B
f() { return 1; }; g() { return 0; }; f || launch a; g && launch b
f() { launch $A; }; A=1 f; launch ${A:-none}
f() { (($1)) || return 0; launch $1; f $(($1 - 1)); }; f 2
f() { A=$1; }; A=1; B=2 f 3; launch $A
A=1; (A=2; launch $A); launch $A; { A=3; }; launch $A
A=1; A=2 | true; launch $A
A=1; A=2 | launch $A
A=1; A=2 & wait; launch $A
f() { launch a; }; (f() { launch b; }); f
(exit 0; launch a); launch b; exit 0; launch c
launch a > /dev/null 2>&1 b; launch c | cat
C='launch "a b" $A'; A=1; eval $C; eval 'B=2'; launch $B
C='launch a'; $C b; $UNSET launch c
read -r -d '' A <<E
    --tp $((1 + 1))
    "x" \$B
    E
    launch $A
read -r -d '' A <<'E'
    $B  c
    E
    launch "$A"
cat <<E > /dev/null; launch a
    launch b
    E
    launch c
A=1,2; IFS=,; launch $A
A=',1,,2, 3,'; IFS=', '; launch $A a,b; IFS=; launch $A
A='1,2 3'; OLD=$IFS; IFS=,; B=($A); IFS=$OLD; launch ${#B[@]} $A
A=1; launch {${A},b{2,3}}x {a,"b,c"} {,d}
for i in {1..999999}; do launch $i; break; done
f() { local -n R=$1; R+=(b); }; A=(a); f A; R=c; launch "${A[@]}" $R
f() { local -i N=1; }; f; N=1+1; launch $N
A=1; f() { if [ -f absent ]; then return 1; fi; A=2; }; f; launch $A
A=(1 2); IFS=,; launch "${A[*]}"
A=(1 2); A=(1 2); B="${A[@]}"; C=${A[*]}; launch "$B" "$C"
source ./sizes.sh; launch $LAYERS $HIDDEN; . ./sizes.sh 8; launch $LAYERS
set -- 2; source sizes.sh; launch $LAYERS
source ./options.sh; launch "$@"
A=1; export B=2; bash ./child.sh x; C=3 bash child.sh y; launch $A
set -a; A=1; C=(3); set +a; B=2; bash child.sh x
export A=1; export -n A; bash child.sh x
export A=1; unset A; A=2; bash child.sh x
set -ea; A=1; bash child.sh x
set -o allexport; A=1; bash child.sh x
env A=1 bash child.sh x
export A=1; bash -c 'launch $A ${B:-b}'
bash -c 'launch ${1:-none}' name 1
"""
# These need a run, or more of Bash than the interpreter has.
PARTLY_UNKNOWN = r"""
launch $'\x41\101'
V=(a b); N='V[1]'; launch ${!N}
A=1; B=1; launch $((0 && A++)) $((1 || A++)) $((1 ? 5 : B++)) $A $B
A=0; launch $((A ? 8 / A : 1))
A=1; ((A <<= 2)); launch $A
A=1; ((A |= 2)); launch $A
A=(1 2); ((A[1]++)); launch ${A[@]}
A=(1 2); ((A[1] = 5)); launch ${A[@]}
A=1; B=1; ((A = 1 / 0, B = 2)); launch $B
set -- a b; for i; do launch $i; done; launch ${!#}
B=1; A=$(false) || B=2; launch $B
read A B <<< '1 2 3'; launch $A "$B"
IFS=, read -ra A <<< 1,2; launch ${A[1]}
A=1; for i in 1; do [ -f child.sh ] && continue; A=2; done; launch $A
A=(); [ -f absent ] && A+=(a); launch ${#A[@]}
A=1; printf -v A %d 2; launch $A
A=1; mapfile -t A < /dev/null; launch ${#A[@]}
A=1; while read A; do :; done < /dev/null; launch "$A"
set -- -t 4; T=1; while getopts t: o; do T=$OPTARG; done; launch $T
launch $(uname) "`uname`" x
launch $(echo aab | sed 's/a*/x/') $(echo a | sed 's/a/&&/') $(echo a | sed -n 's/a/b/')
launch $([ -f absent ] && echo a) $(printf %03d 7) $(echo a | cat -n)
echo a > t; uname > t; launch $(cat t)
launch ${#UNSET} "$UNSET" x$UNSET
A=$(seq 1); launch ${A:-2} $((A + 1)) ${A%1} ${#A}
A=$(true); launch ${A:-2}
A=$(true); launch ${A:+2}
A=($(seq 2)); launch ${#A[@]}
A=($(seq 2) c); launch ${A[1]}
N=0; for i in $(seq 2); do N=$((N + 1)); done; launch $N
A=(a b); A[$(seq 0 0)]=c; launch ${A[0]}
A=1; [ -f absent ] && A=2; launch $A
A=1; [ -f child.sh ] && A=2; launch $A
set -- a; [ -f absent ] || shift; launch ${1:-none}
A=1; f() { [ -f child.sh ] && return; A=2; }; f; launch $A
A=abc; launch ${A//[ab]/x} ${A/#a/x} ${A@Q} ${A^^b}
A=a; launch ${A/a/&b}
A=1; false; launch $?
[[ a < b ]] && A=1 || A=2; launch $A
A=1; B=2; launch ${!A*}
"""
FILES = {
    "sizes.sh": "LAYERS=${1:-4}\nHIDDEN=$((LAYERS * 64))\nreturn\nHIDDEN=0\n",
    "options.sh": "set -- a b\n",
    "child.sh": "launch ${A:-a} ${B:-b} ${C:-c} $1\nA=9\n",
}


def scripts(table):
    return [each.replace("\n    ", "\n") for each in re.split(r"\n(?! )", table.strip())]


def launches(text, folder):
    """The words of each launch, as Bash and as the interpreter give them."""
    stub = '#!/bin/sh\nfor word; do printf "<%s>" "$word"; done >> "$WORDS"\necho >> "$WORDS"\n'
    for name, content in (FILES | {"train.sh": text + "\n", "launch": stub, "words": ""}).items():
        (folder / name).write_text(content)
    (folder / "launch").chmod(0o700)
    subprocess.run(
        [BASH, "train.sh"],
        cwd=folder,
        env={"PATH": f"{folder}:/usr/bin:/bin", "WORDS": str(folder / "words")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=20,
    )
    commands = []
    Script(folder / "train.sh", lambda command: commands.append(command.words)).start(text + "\n")
    ours = [words[words.index("launch") + 1 :] for words in commands if "launch" in words]
    return (folder / "words").read_text(), ours


def spelt(words):
    return "".join(f"<{word}>" for word in words)


@pytest.mark.parametrize("text", scripts(FOLLOWED))
def test_the_words_are_those_of_bash(text, tmp_path):
    real, ours = launches(text, tmp_path)
    assert real
    assert "".join(f"{spelt(words)}\n" for words in ours) == real


@pytest.mark.parametrize("text", scripts(PARTLY_UNKNOWN))
def test_a_word_that_differs_from_bash_is_unknown(text, tmp_path):
    real, ours = launches(text, tmp_path)
    pattern = "".join(
        "".join(re.escape(spelt([word])) if is_known(word) else "(<.*>)?" for word in words) + "\n"
        for words in ours
    )
    assert re.fullmatch(pattern, real)
