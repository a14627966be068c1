#!/bin/bash
SCENARIO=$1
PRECISION=${PRECISION:-bf16}
length=1024

case $SCENARIO-$PRECISION in
    Offline-bf16) batch=128 prefill=1 pad=32 ratio=0.006 prefills=4 ;;
    Offline-fp8) batch=1024 prefill=16 pad=64 ratio=0.017 prefills=16 ;;
    Server-bf16) batch=128 prefill=1 pad=32 ratio=0.006 prefills=2 ;;
    Server-fp8) batch=768 prefill=4 pad=32 ratio=0.006 prefills=4 ;;
    *) echo "usage: $0 Offline|Server" >&2; exit 1 ;;
esac

if [ "$PRECISION" = fp8 ]; then
    export QUANT_CONFIG=hqt/llama2-70b-8x/config_meas_maxabs_quant_MAXABS_HW.json
fi
export SKIP_TOKENIZER_IN_TGI=true PT_HPU_ENABLE_LAZY_COLLECTIVES=true
export MAX_INPUT_SEQ_LEN=$length MAX_TOTAL_TOKENS=$((2 * length))
export BATCH_BUCKET_SIZE=$batch PREFILL_BATCH_BUCKET_SIZE=$prefill PAD_SEQUENCE_TO_MULTIPLE_OF=$pad

text-generation-launcher --port 8080 --sharded true --num-shard 8 --dtype bfloat16 \
    --model-id /mnt/weka/data/pytorch/llama2/Llama-2-70b-chat-hf \
    --max-input-length $length --max-total-tokens $MAX_TOTAL_TOKENS \
    --max-batch-prefill-tokens $((prefills * length)) \
    --max-batch-total-tokens $((batch * MAX_TOTAL_TOKENS)) \
    --shard-uds-path /tmp/text-generation-server-$SCENARIO \
    --max-concurrent-requests 1024 --max-waiting-tokens 20 --waiting-served-ratio $ratio &
wait
