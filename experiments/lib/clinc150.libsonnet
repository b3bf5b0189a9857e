// CLINC150: Larson and colleagues (EMNLP 2019). CC BY 3.0. The arguments of the data set clinc150.
local github = import 'github.libsonnet';
local file = github('clinc/oos-eval', '828f8093932c8fe6ca7936c3d2e52903b1c523de');

{
  path: file('data/data_full.json', 'clinc150/data_full.json', '36923c3705a59e08fe9c3883d8bc2dd966ef93e22cb78ac41171782a698d56e0'),
  domains_path: file('data/domains.json', 'clinc150/domains.json', 'b947b579d3b8e74b06f93b01083d8efaff2888b43a3e362533bd88a6e1211b3a'),
}
