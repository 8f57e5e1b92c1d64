/* What a round is made of. Each step acts for `end`, which is open, and keeps both worlds alike. */
#pragma once

#include "compare.h"
#include "draw.h"
#include "round.h"

/* The listener under the preload, and the most that may be left unread. */
extern int route, capacity;

/* steps_of_traffic.c */
void pause_briefly(void);
void settle_both(void);
void start_in_both(int end, struct request request);
void finish_in_both(int end);
void drain(int end);
void send_surely(int end, int least);
void seek_lane(int end);
void step_send(int end);
void step_recv(int end);
void step_talk(int end);
void step_age(int end);
void step_look(int end);
void step_epoll(int end);
void step_option(int end);
void step_flood(int end);
void step_cross(int end);
void step_order(int end);
void step_raw_read(int end);
void step_raw_write(int end);
void register_for(int end, uint32_t events);

/* steps_of_waiting.c */
void step_sleep(int end);
void step_thread(int end);
void step_two_writers(int end);

/* steps_of_custody.c */
bool is_held_elsewhere(int end);
void begin_ending(void);
void fork_successor(int end, bool parent_holds);
void end_holder(int end);
void end_process(int end);
void step_dup(int end);
void step_pin(int end);
void step_pin_both(int end);
void step_exec(int end);
void step_spawn(int end);
void step_holder(int end);
void step_successor(int end);
void step_limit(int end);
void step_stop(int end);
void step_shutdown(int end);
void step_close(int end);
void step_exit(int end);
void step_kill(int end);
void step_lose(int end);
