{
 "device": "cpu",
 "model": {
  "name": "causal_lm",
  "pretrained": "bases/llama",
  "adapter": {
   "name": "lora",
   "rank": 2
  }
 },
 "data": {
  "train": {
   "name": "table",
   "path": "data/words.csv",
   "prompt": "{word}=",
   "target": "{reversed}"
  },
  "val": {
   "name": "table",
   "path": "data/words.csv",
   "prompt": "{word}=",
   "target": "{reversed}",
   "limit": 4
  }
 },
 "stages": [
  {
   "id": "shared",
   "optimizer": {
    "name": "adamw",
    "lr": 0.03,
    "eps": 0.001
   },
   "max_steps": 1,
   "batch_size": 5,
   "report_every_n": 1,
   "keep_last": 1
  },
  {
   "id": "train",
   "optimizer": {
    "name": "adamw",
    "lr": 0.03,
    "eps": 0.001
   },
   "max_steps": 2,
   "batch_size": 5,
   "report_every_n": 1,
   "keep_last": 1
  }
 ]
}
