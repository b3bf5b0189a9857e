// Piano performances from the ASAP dataset: Foscarin et al. (ISMIR 2020). CC BY-NC-SA 4.0.
// Folders of MIDI files under $FW_DATA, so there is no single file to download. They come from
// fosfrancesco/asap-dataset on GitHub, commit afc815c75c42e83a79c03feb6da8a35e77d4c6b8.
{
  train: 'piano/train',
  valid: 'piano/valid',
  test: 'piano/test',
}
