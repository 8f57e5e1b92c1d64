survey_programs = [
  executable('echo', 'echo.c', override_options: unsanitized),
  executable('static_echo', 'echo.c', link_args: '-static', override_options: unsanitized + ['b_pie=false']),
]

survey_tests = {
  'survey': ['test_survey.py', 'Survey', 'host'],
  'survey-scale': ['test_survey.py', 'Scale', ['host', 'long']],
  'compare': ['test_compare.py', 'Compare', 'host'],
  'compare-verdicts': ['test_compare.py', 'Verdicts', ['host', 'long']],
  'compare-verbs': ['test_compare.py', 'Verbs', ['two-hosts', 'long']],
}
if host_machine.cpu_family() == 'x86_64' and find_program('go', required: false).found()
  survey_tests += {'survey-go': ['test_survey.py', 'Go', 'host']}
endif

foreach name, how : survey_tests
  test(name, python,
    args: [files(how[0]), how[1]],
    env: test_env,
    depends: [survey_programs, rspreload, librspreload],
    suite: how[2],
    timeout: 600)
endforeach
