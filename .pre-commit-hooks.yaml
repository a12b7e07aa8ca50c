- id: nbsafe
  name: nbsafe
  description: Find what would stop a notebook's DataLoader workers on Windows, macOS and Python 3.14.
  entry: nbsafe check
  language: python
  files: (?i)\.ipynb$
  exclude: (^|/)\.ipynb_checkpoints/
  require_serial: true
