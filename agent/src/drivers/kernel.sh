# A bash kernel. agent/src/exec/kernels/driver.rs describes the channel, descriptor 3.
trap : INT
printf R >&3
while IFS= read -r -d '' -u 3 __field; do
    if [[ $__field == *=* ]]; then
        export -- "${__field?}" 2>/dev/null
    elif [[ $__field ]]; then
        unset -v -- "$__field" 2>/dev/null
    else
        IFS= read -r -d '' -u 3 __field
        # Sourced, so that an interrupt can return from it and `declare` stays global.
        trap 'return 130' INT
        source <(printf '%s\n' "$__field") 3>&-
        __field=$?
        trap : INT
        ((__field == 0)) ||
            printf '{"raised": {"name": "ExitStatus", "value": "%d", "traceback": ""}}\n' "$__field" >&3
        echo >&3
    fi
done
