check = dependency('check')

subdir('support')
subdir('fuzz')
subdir('apps')
subdir('rsocket')
subdir('rules')
subdir('command')
subdir('verbs')
