# The same bits on every run: no timing chooses the schedule, and sums keep their canonical order.
schedule:
  search: model
numerics:
  reorder: false
precision:
  compute: f32
