// GSM8K: Cobbe et al. (2021). MIT. `solutions` has four models' attempts at the test questions.
local github = import 'github.libsonnet';
local file = github('openai/grade-school-math', '3101c7d5072418e28b9008a6636bde82a006892c');

{
  test: file(
    'grade_school_math/data/test.jsonl',
    'gsm8k/test.jsonl',
    '3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14',
  ),
  solutions: file(
    'grade_school_math/data/example_model_solutions.jsonl',
    'gsm8k/example_model_solutions.jsonl',
    '4bc62db838f8418365d51c627bd66294cbdca9fb7f01519cb13f0dce8c51580b',
  ),
}
