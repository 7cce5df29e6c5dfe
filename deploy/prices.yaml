# A price list for `laneway plan`. docs/planning.md has every key.
# The prices are examples, not quotes: put in your own.
prices: # In dollars, for one unit: one modelled device, as in docs/simulation.md.
  gpu: {per_hour: 12, max_units: 10} # A server with four H100s
  tpu: {per_hour: 10.8, max_units: 10} # A v6e-8 slice
  lpu: {input_per_mtok: 0.59, output_per_mtok: 0.79, max_units: 4} # 250,000 tokens per minute

classes:
  # Without the allowance, no number of GPUs starts a prompt of 7,000 tokens in time.
  interactive: {ttft: 500ms, ttft_per_1k_tokens: 50ms, tpot: 50ms}

on_target: 99%
bulk_tokens_per_s: 12000
