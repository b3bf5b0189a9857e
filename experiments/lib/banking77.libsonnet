// BANKING77: Casanueva, Temčinas, Gerz, Henderson and Vulić (2020). CC BY 4.0. Columns: text, category.
local github = import 'github.libsonnet';
local file = github('PolyAI-LDN/task-specific-datasets', '57ec275d8078af65b7731c2a98be812d844a6d6b');

{
  train: file('banking_data/train.csv', 'banking77/train.csv', 'b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b'),
  test: file('banking_data/test.csv', 'banking77/test.csv', 'd12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d'),
}
