# The fastest program for this machine: candidates are timed, and sums may be reordered.
schedule:
  search: measure
numerics:
  reorder: true
precision:
  compute: native
