/* Silent unless RSPRELOAD_LOG asks. Lines go to standard error or RSPRELOAD_LOG_FILE. */
#pragma once

enum log_level {
	LOG_LEVEL_NONE,
	LOG_LEVEL_ERROR,
	LOG_LEVEL_INFO,
	LOG_LEVEL_DEBUG,
};

extern enum log_level log_threshold;

/* Reads the environment. Call it before there are threads. */
void log_configure(void);

/* Writes one line whatever the threshold, with control characters escaped. Keeps errno. */
void log_line(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define log_at(level, ...) (log_threshold >= (level) ? log_line(__VA_ARGS__) : (void)0)
#define log_error(...) log_at(LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_info(...) log_at(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_debug(...) log_at(LOG_LEVEL_DEBUG, __VA_ARGS__)
