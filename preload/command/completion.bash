# shellcheck shell=bash
# Completes the rspreload command.

_rspreload() {
	local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]}
	local choices='' options='' kind='' i

	if ((COMP_CWORD == 1)); then
		choices='survey run status compare capture off on reload check explain doctor probe keygen import' options='--version'
	else
		case ${COMP_WORDS[1]} in
		survey) options='--seconds --json' ;;
		run) options='--rules --rule --summary --go --' kind=-c ;;
		status) options='--json --watch --prometheus' choices=$(cd /proc && echo [0-9]*) ;;
		compare) options='--seconds --json' choices=$(cd /proc && echo [0-9]*) ;;
		capture) options='--seconds --json --write' choices=$(cd /proc && echo [0-9]*) ;;
		off | on) options='--all --host' choices=$(cd /proc && echo [0-9]*) ;;
		reload) options=--all choices=$(cd /proc && echo [0-9]*) ;;
		doctor) choices=$(cd /proc && echo [0-9]*) ;;
		probe) options='--listen --service --program --port --json' ;;
		explain) options='--rules --peer' choices='listen connect' ;;
		check | keygen | import) kind=-f ;;
		esac
	fi
	case $before in
	--rules | --write) choices='' kind=-f ;;
	--rule | --peer | --seconds) choices='' kind='' ;;
	esac
	# What follows the program's name is the program's own.
	for ((i = 2; i < COMP_CWORD; i++)); do
		[[ ${COMP_WORDS[1]} = run ]] || break
		case ${COMP_WORDS[i]} in
		--rules | --rule) ((i++)) ;;
		-*) ;;
		*) kind=-f options='' ;;
		esac
	done
	[[ $word != -* ]] || choices="$options --help" kind=''
	[[ $kind != -f ]] || compopt -o filenames 2>/dev/null
	mapfile -t COMPREPLY < <(compgen ${kind:+"$kind"} -W "$choices" -- "$word")
}

complete -F _rspreload rspreload
