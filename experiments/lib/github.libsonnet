// A public file in a GitHub repository, pinned by commit and checksum.
// `file` is where it is looked for under $FW_DATA before anything is downloaded.
function(repository, commit) function(path, file, sha256) {
  url: 'https://raw.githubusercontent.com/%s/%s/%s' % [repository, commit, path],
  file: file,
  sha256: sha256,
}
