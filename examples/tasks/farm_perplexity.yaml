task: farm_perplexity
tag: farm
dataset_path: json
dataset_kwargs:
  data_files:
    test: examples/tasks/farm.jsonl
test_split: test
output_type: loglikelihood_rolling
num_fewshot: 0
doc_to_text: ""
doc_to_target: "{{question}} {{answer}}"
metric_list:
  - metric: bits_per_byte
    aggregation: bits_per_byte
    higher_is_better: false
