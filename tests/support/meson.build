# A Check program defines test_suite() and links this for its main().
test_support = declare_dependency(
  link_with: static_library('support', 'main.c', dependencies: check),
  include_directories: include_directories('..'),
  dependencies: [check, threads])
