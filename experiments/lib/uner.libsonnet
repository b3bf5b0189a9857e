// Universal NER, English Web Treebank: Mayhew, Blevins and colleagues (NAACL 2024). CC BY-SA 4.0.
local github = import 'github.libsonnet';
local file = github('UniversalNER/UNER_English-EWT', '8ed072de2fd24022cc62458997fe96a8fe191ea4');

{
  dev: file('en_ewt-ud-dev.iob2', 'uner/en_ewt-ud-dev.iob2', '0cafd881cf31d39897b6d588420fab8fbbe4423d271725c59921ac9dd49c0713'),
  test: file('en_ewt-ud-test.iob2', 'uner/en_ewt-ud-test.iob2', '821ad826d5f503ac03b4edc3fbc2174f21fbb005ec25863caf2051c434616d6e'),
}
