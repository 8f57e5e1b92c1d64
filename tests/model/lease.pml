/*
 * The switch machine: preload/lease/machine.h, with the same names and in the same order. world.pml
 * has the lane and the TCP leg, lane_job.pml one lease after another, and program.pml the calls and
 * the claims.
 *
 * A step acts on the last look, however old that is. Anything may happen between a look and a step,
 * or between two steps, a death too. Peers are honest and no write is hidden, so the checks for
 * those become assertions. In a d_step the first option that can be taken is, so `::` reads as
 * `else if`.
 */

#define COURSE_RUNNING 0
#define COURSE_LEAVING 1
#define COURSE_FOLLOWING 2
#define COURSE_LEFT 3
#define COURSE_PEER_GONE 4

#define TX_TCP 0
#define TX_SWITCHING 1
#define TX_LANE 2
#define TX_RESEND 3
#define TX_DONE 4

#define RX_TCP 0
#define RX_READY 1
#define RX_LANE 2
#define RX_SKIP 3
#define RX_DONE 4

/* Faults to plant, each of which must be caught. */
#define NEWS_BEFORE_DELIVERY 1
#define POSITION_BEFORE_FOLLOW 2
#define NO_GUARD 3
#define NO_GUARDING_HEADER 4
#define HEADER_BEFORE_REACHED 5
#define EARLY_FIN 6
#define NO_SKIP 7
#define DOUBT_IGNORED 8
#define NO_ROOM_MADE 9
#define HOLDER_FORGOTTEN 10
#define EARLY_SHUT_READ 11
#define UNSURE_REPORT 12
#define LEADER_WAITS 13
#define NO_EPOCHS 14
#define UNREAD_KEPT 15
#define EARLY_RENEW 16
#define NO_LOOK_AFTER_SEND 17
#define CREDIT_FORGOTTEN 18
#define RESEND_DROPPED 19
#define ERROR_USED_UP 20
#define NO_PROBES 21
#define FIN_OVERTAKES 22
#define COPY_DROPPED_EARLY 23
#define READER_IGNORES_AGE 24
#define WRITER_IGNORES_AGE 25
#define UNSEEN_READ_IGNORED 26
#define STAND_IN_COPIES 27
#define CLOSED_COMES_LAST 28
#define NO_ABORT 29
#define LATE_RESEND_IGNORED 30
#define NO_CROSSING 31
#define SKIP_BEFORE_RESEND 32
#define RESEND_POSITION_GUESSED 33
#define NO_END 34
#define RESTS_WITH_KEPT_BYTES 35
#define CLOSED_END_WAITS 36

typedef Requests {
	bit lacks_evidence; /* the opposite of may_switch_rx */
	bit leave;
	bit hands_over;
	bit forsakes;
	bit shut_write;
	bit shut_read;
	bit closed;
	bit closed_with_unread;
	bit has_waited;
	bit fin_is_late;
	bit is_quiet;
}

typedef Machine {
	unsigned course : 3;
	unsigned tx : 3;
	unsigned rx : 3;
	unsigned news : 10;
	bit is_broken;
	bit pollin;
	bit is_hung_up;
	bit pollhup;
	bit pollerr;
	bit is_delivered;
	unsigned told : 10;
	bit cut;
	bit reset_is_ours;
	unsigned tx_start : 2;
	unsigned tx_switch_offset : 4;
	unsigned resend_from : 2;
	bit has_resync;
	bit resync_left;
	bit sent_fin;
	bit resend_came_late;
	unsigned rx_start : 2;
	bit reached_is_delivered;
	bit leads;
	unsigned reported : 2;
	unsigned surely_reported : 2;
	unsigned consumed_at_break : 2;
	unsigned next_on_leg : 3; /* plus one, for the header */
	unsigned resume_offset : 4;
	unsigned return_mark : 4;
}

Requests requests[2];
Machine machines[2];
#define R requests[me]
#define M machines[me]

#include "world.pml"

#define heard(note) has(M.news, note)
#define has_told(note) has(M.told, note)

inline tell(note)
{
	assert(!has_told(note));
	M.told = M.told | 1 << note;
	M.is_delivered = false;
	post(note)
}

#define kept_from (released < M.tx_start -> M.tx_start : released)
#define keeps_bytes (kept_from != LANE.sent)
#define is_at_rest (R.is_quiet && (!keeps_bytes || fault == RESTS_WITH_KEPT_BYTES))
#define machine_tcp_left                                                                           \
	(!heard(SWITCH) -> 99                                                                      \
			 : (FAR_LANE.switch_value > LEG.received                                   \
				    -> FAR_LANE.switch_value - LEG.received : 0))
#define has_peer_left (heard(LEAVE) || heard(FOLLOW))
#define is_closed_everywhere (R.closed && (!R.hands_over || fault == HOLDER_FORGOTTEN))
#define has_left_lane (R.forsakes || R.closed)
#define machine_is_running (M.course == COURSE_RUNNING)

/* machine_sends() and machine_receives(). */
#define sends_over_leg (M.tx == TX_TCP || M.tx == TX_DONE)
#define sends_over_lane (M.tx == TX_LANE && machine_is_running)
#define receives_over_leg (M.rx == RX_TCP || M.rx == RX_DONE)
#define receives_over_lane                                                                         \
	((M.rx == RX_LANE || M.rx == RX_SKIP) &&                                                   \
	 !(R.hands_over && M.course == COURSE_LEFT && (M.rx == RX_SKIP || heard(FOLLOW)) &&        \
	   !holds_only_copy))

#define is_short_of_mark(unread) (LEG.received + unread < M.return_mark && leg_has_received)
#define machine_awaits_return                                                                      \
	(M.rx != RX_DONE -> M.course != COURSE_PEER_GONE && lane_unread                            \
			  : !M.is_hung_up && is_short_of_mark(leg_unread))

#define leg_pollin (leg_unread > 0 && M.rx == RX_LANE && M.course == COURSE_RUNNING)
#define leg_pollhup (leg_is_reset || (LEG.fin && leg_has_hung_up))
#define machines_news (LANE.news & ~(1 << RENEW))

inline look_at_leg()
{
	M.pollin = leg_pollin;
	M.is_hung_up = leg_has_hung_up;
	M.pollhup = leg_pollhup;
	M.pollerr = leg_is_reset
}

#define must_abort                                                                                 \
	(is_closed_everywhere && R.closed_with_unread && lane_unread && fault != NO_ABORT &&       \
	 (M.rx != RX_DONE || is_short_of_mark(0)))
#define lingers (is_closed_everywhere && M.course == COURSE_LEFT && M.rx != RX_DONE && !must_abort)

#define would_reset                                                                                \
	(must_abort || (lossy && M.course == COURSE_LEFT && !M.leads && M.rx != RX_DONE &&         \
			!R.hands_over && !has_left_lane && lane_unread))

inline finish_tx()
{
	M.tx = TX_DONE;
	M.resend_from = 0;
	LEG.aborts = would_reset
}

inline machine_reset()
{
	leg_reset();
	lane_abandon();
	LEG.own_error = true;
	M.course = COURSE_PEER_GONE;
	M.tx = TX_DONE;
	M.rx = RX_DONE
}

/* course.c */

inline report_consumed()
{
	M.reported = LANE.consumed;
	M.is_delivered = false;
	post(REPORT + LANE.consumed)
}

#define is_sure_of_fin (R.shut_write || (is_closed_everywhere && !R.closed_with_unread))

inline tell_leaving(note)
{
	if
	:: lossy && is_sure_of_fin && fault != NO_END -> tell(END)
	:: else
	fi;
	FAR_LEG.is_taken_in = FAR_LEG.is_taken_in || (!R.closed && lane_unread > RECEIVE_BUFFER);
	if
	:: (R.closed || R.shut_write) && fault != CLOSED_COMES_LAST -> tell(CLOSED)
	:: else
	fi;
	tell(note);
	LEG.fin = LEG.fin || (R.shut_write && fault == EARLY_FIN)
}

inline begin_leaving()
{
	report_consumed();
	M.surely_reported = M.reported;
	tell_leaving(LEAVE);
	M.course = COURSE_LEAVING
}

#define reason_to_leave (R.leave || R.closed || R.shut_write || R.shut_read)

inline begin_following()
{
	M.resend_from = (fault == POSITION_BEFORE_FOLLOW -> kept_from : 0);
	if
	:: lossy && !has_told(LEAVE) && fault != NO_CROSSING -> begin_leaving()
	:: else
	fi;
	if
	:: has_told(LEAVE) -> tell(FOLLOW)
	:: else -> tell_leaving(FOLLOW)
	fi;
	M.course = COURSE_FOLLOWING
}

inline begin_resending(with_header)
{
	M.course = COURSE_LEFT;
	if
	:: M.tx == TX_TCP
	:: M.tx != TX_TCP && with_header -> M.has_resync = true; M.resync_left = true
	:: else -> LANE.resend_value = from; tell(RESEND)
	fi;
	M.resend_from = from;
	M.tx = TX_RESEND
}

inline resend_unasked(with_header)
{
	holds = heard(REACHED) || fault == HEADER_BEFORE_REACHED;
	from = (holds -> kept_from : M.tx_start);
	begin_resending((holds && with_header))
}

#define owes_fin ((R.closed || R.shut_write) && !R.hands_over)
#define needs_header                                                                               \
	(lossy || (!owes_fin && lane_unread && !heard(FOLLOW) && !M.is_hung_up &&                  \
		   fault != NO_GUARDING_HEADER))

inline lead()
{
	M.leads = true;
	waits = needs_header;
	resend_unasked(waits)
}

inline fail_over()
{
	resend_unasked(true)
}

#define death_would_reset (keeps_bytes || lossy)

inline lose_peer()
{
	M.course = COURSE_PEER_GONE;
	M.reset_is_ours = !death_would_reset && M.has_resync && LEG.sent == M.tx_switch_offset + 1;
	M.reset_is_ours = M.reset_is_ours || (heard(END) && M.rx == RX_LANE && !keeps_bytes);
	if
	:: !death_would_reset && R.hands_over && M.rx == RX_LANE && lane_unread && !M.pollhup ->
		leg_reset();
		M.reset_is_ours = true
	:: else
	fi;
	FAR_LEG.is_taken_in = FAR_LEG.is_taken_in ||
			      (M.rx == RX_READY && heard(SWITCH) && leg_unread < machine_tcp_left);
	if
	:: M.tx < TX_RESEND -> finish_tx()
	:: else
	fi
}

inline mourn_peer()
{
	resets = keeps_bytes && !M.pollhup;
	M.cut = resets && leg_unread;
	if
	:: M.cut -> LEG.own_error = true; leg_send(HEADER)
	:: resets && !M.cut -> leg_reset()
	:: else
	fi;
	lose_peer()
}

inline abandon_lane()
{
	lane_abandon();
	M.news = machines_news;
	M.consumed_at_break = LANE.consumed;
	M.is_broken = true
}

inline react_to_leg()
{
	if
	:: lossy -> abandon_lane()
	:: else -> assert(M.is_hung_up); mourn_peer()
	fi
}

#define lacks_header                                                                               \
	(lossy && M.rx == RX_LANE && M.reached_is_delivered && is_at_rest && !leg_unread)
#define awaits_hang_up (machine_is_running && M.is_broken && lacks_header && !R.has_waited)

inline step_broken()
{
	if
	:: lacks_header && M.is_hung_up -> lose_peer()
	:: !lacks_header || R.has_waited || reason_to_leave -> fail_over()
	:: else -> moved = false
	fi
}

inline step_running()
{
	if
	:: M.is_broken -> step_broken()
	:: M.is_hung_up || (M.rx == RX_LANE && M.pollin) -> react_to_leg()
	:: reason_to_leave -> begin_leaving()
	:: else -> moved = false
	fi
}

#define may_lead ((!needs_header || M.tx == TX_TCP || R.has_waited) && fault != LEADER_WAITS)

inline step_leaving()
{
	if
	:: (M.is_delivered && may_lead) || heard(FOLLOW) -> lead()
	:: M.is_broken -> fail_over()
	:: else -> moved = false
	fi
}

inline step_following()
{
	if
	:: !M.is_delivered && !M.is_broken -> moved = false
	:: else ->
		from = (fault == POSITION_BEFORE_FOLLOW -> M.resend_from : kept_from);
		begin_resending(false)
	fi
}

inline step_course()
{
	if
	:: M.course <= COURSE_LEAVING && heard(LEAVE) -> begin_following()
	:: M.course == COURSE_RUNNING -> step_running()
	:: M.course == COURSE_LEAVING -> step_leaving()
	:: M.course == COURSE_FOLLOWING -> step_following()
	:: else -> moved = false
	fi
}

/* sending.c */

inline step_tx_tcp()
{
	if
	:: !heard(READY) -> moved = false
	:: else ->
		M.tx_switch_offset = LEG.sent;
		LANE.switch_value = LEG.sent;
		tell(SWITCH);
		M.tx = TX_SWITCHING
	fi
}

inline step_tx_switching()
{
	if
	:: !heard(REACHED) && leg_unacknowledged -> moved = false
	:: else -> M.tx = TX_LANE
	fi
}

#define needs_guard (lossy && !is_at_rest && fault != NO_GUARD)

inline step_tx_lane()
{
	moved = LEG.aborts != needs_guard;
	LEG.aborts = needs_guard
}

/* A byte at a time, so that a death can come between any two. A full leg is given room. */
inline step_tx_resend()
{
	if
	:: !M.resync_left && M.resend_from == LANE.sent ->
		if
		:: !lossy -> tell(RESENT)
		:: else
		fi;
		finish_tx()
	:: leg_is_reset ->
		LEG.error = LEG.error && fault != ERROR_USED_UP;
		look_at_leg();
		finish_tx()
	:: leg_is_full && fault == NO_ROOM_MADE -> moved = false
	:: M.resync_left -> leg_send(HEADER + M.resend_from); M.resync_left = false; look_at_leg()
	:: else -> leg_send(LANE.bytes[M.resend_from]); M.resend_from++; look_at_leg()
	fi
}

#define may_stop_aborting (LEG.aborts && !R.closed && !would_reset)

inline step_tx_done()
{
	if
	:: may_stop_aborting -> LEG.aborts = false
	:: !may_stop_aborting && (M.sent_fin || !(R.shut_write || lingers)) -> moved = false
	:: else -> M.sent_fin = true; LEG.fin = LEG.fin || !leg_is_reset
	fi
}

#define was_reset (M.pollerr && !heard(CLOSED))
#define is_peer_dead                                                                               \
	(lossy -> !has_peer_left && !has_told(LEAVE) &&                                            \
			  (M.course == COURSE_PEER_GONE || (was_reset && !heard(SWITCH)))          \
		: was_reset || !heard(RESENT))
#define has_died_before_resend                                                                     \
	(M.course >= COURSE_LEFT && M.is_hung_up && keeps_bytes && is_peer_dead &&                 \
	 leg_was_ended_early && fault != LATE_RESEND_IGNORED)

inline step_tx()
{
	if
	:: !M.resend_came_late && has_died_before_resend ->
		M.resend_came_late = true;
		LEG.own_error = true
	:: M.tx == TX_TCP && machine_is_running -> step_tx_tcp()
	:: M.tx == TX_SWITCHING && machine_is_running -> step_tx_switching()
	:: M.tx == TX_LANE && machine_is_running -> step_tx_lane()
	:: M.tx == TX_RESEND && fault == SKIP_BEFORE_RESEND -> step_tx_resend()
	:: M.tx == TX_DONE -> step_tx_done()
	:: else -> moved = false
	fi
}

/* receiving.c */

inline end_rx()
{
	M.rx = RX_DONE;
	LEG.error = LEG.error && !M.reset_is_ours;
	if
	:: M.cut -> leg_reset(); LEG.own_error = true
	:: else
	fi
}

inline return_to_leg()
{
	M.resume_offset = (lossy -> LEG.received : 0);
	M.return_mark = (lane_unread && heard(SWITCH) -> LEG.received + RECEIVE_BUFFER : 0);
	M.rx = RX_DONE
}

#define holds_only_copy                                                                            \
	(!lossy && !heard(RESENT) && !has_left_lane && lane_unread && fault != COPY_DROPPED_EARLY)
#define leg_was_read_unseen (!leg_has_received && fault != UNSEEN_READ_IGNORED)
#define has_peer_died (M.is_hung_up && !(lossy -> heard(FOLLOW) : heard(RESENT)))
#define is_owed_the_rest                                                                           \
	(M.course == COURSE_LEFT && M.tx == TX_DONE &&                                             \
	 (M.leads || (has_told(LEAVE) && heard(FOLLOW))) && !has_peer_died &&                      \
	 (fault == UNSURE_REPORT -> M.reported : M.surely_reported) == LANE.consumed)
#define may_let_lane_go                                                                            \
	(is_owed_the_rest &&                                                                       \
	 (has_left_lane || !lane_unread || leg_was_read_unseen ||                                  \
	  (R.hands_over && heard(FOLLOW) && !holds_only_copy)))

inline step_rx_tcp()
{
	if
	:: M.course >= COURSE_LEFT -> M.cut = M.cut && !leg_unread; end_rx()
	:: !machine_is_running || R.lacks_evidence -> moved = false
	:: leg_was_read_unseen -> begin_leaving()
	:: else -> tell(READY); M.rx = RX_READY
	fi
}

inline step_rx_short()
{
	if
	:: !heard(SWITCH) -> M.cut = M.cut && !leg_unread; end_rx()
	:: leg_unread && (M.cut || lane_unread || leg_unread > machine_tcp_left) -> moved = false
	:: else -> M.cut = M.cut || !leg_unread; end_rx()
	fi
}

inline begin_skipping(header)
{
	assert(from >= M.rx_start && from <= LANE.consumed);
	M.next_on_leg = (fault == NO_SKIP -> LANE.consumed : from) + 1 - header;
	M.rx = RX_SKIP
}

#define peer_resends (has_peer_left || M.is_broken)

inline step_rx_ready_left()
{
	if
	:: (peer_resends -> !holds_only_copy : may_let_lane_go) -> return_to_leg()
	:: M.is_hung_up && lossy -> abandon_lane()
	:: M.is_hung_up -> lose_peer()
	:: peer_resends && !machine_tcp_left ->
		if
		:: fault == RESEND_POSITION_GUESSED -> from = M.rx_start; begin_skipping(0)
		:: else -> M.rx = RX_LANE
		fi
	:: else -> moved = false
	fi
}

#define is_alone (M.course == COURSE_PEER_GONE)

inline step_rx_ready()
{
	if
	:: M.course == COURSE_LEFT -> step_rx_ready_left()
	:: else -> moved = false
	fi;
	if
	:: moved
	:: is_alone && machine_tcp_left -> moved = true; step_rx_short()
	:: machine_tcp_left || (!is_alone && peer_resends)
	:: LEG.received == FAR_LANE.switch_value ->
		moved = true;
		if
		:: !is_alone -> tell(REACHED)
		:: else
		fi;
		M.rx = RX_LANE
	:: else -> moved = true; assert(lossy && !is_alone); abandon_lane()
	fi
}

#define was_followed (M.leads || heard(FOLLOW) || (M.reached_is_delivered && !heard(LEAVE)))
#define is_sure (M.surely_reported == (fault == CREDIT_FORGOTTEN -> M.reported : M.consumed_at_break))

inline skip_bare_bytes()
{
	if
	:: !has_told(LEAVE) ->
		assert(heard(LEAVE) || !M.reached_is_delivered);
		from = M.rx_start;
		begin_skipping(0)
	:: (is_sure && (was_followed || M.surely_reported == M.rx_start)) || fault == DOUBT_IGNORED ->
		from = M.surely_reported;
		begin_skipping(0)
	:: else -> in_doubt = has_broken; machine_reset()
	fi
}

#define notes_may_come (lossy && !M.is_broken)

inline step_rx_resync()
{
	if
	:: leg_unread && FAR_LEG.bytes[0] >= HEADER ->
		from = FAR_LEG.bytes[0] - HEADER;
		begin_skipping(1)
	:: notes_may_come && has_peer_left && fault != FIN_OVERTAKES -> moved = false
	:: !M.is_hung_up && (!leg_unread || !M.is_broken) -> moved = false
	:: notes_may_come -> abandon_lane()
	:: leg_unread && M.is_broken -> skip_bare_bytes()
	:: else -> lose_peer()
	fi
}

inline step_rx_left()
{
	if
	:: heard(RESEND) -> from = FAR_LANE.resend_value; begin_skipping(0)
	:: may_let_lane_go -> return_to_leg()
	:: (M.leads || heard(FOLLOW)) && M.is_broken -> skip_bare_bytes()
	:: else -> step_rx_resync()
	fi
}

inline step_rx_report()
{
	if
	:: !has_told(LEAVE) || heard(FOLLOW) || (M.is_broken && lossy) -> moved = false
	:: M.reported != LANE.consumed -> report_consumed()
	:: M.is_delivered && M.surely_reported != M.reported -> M.surely_reported = M.reported
	:: else -> moved = false
	fi
}

#define has_caught_up (M.next_on_leg == LANE.consumed + 1)
#define is_ahead_of_leg                                                                            \
	((!is_closed_everywhere || !M.is_hung_up || fault == CLOSED_END_WAITS) && lane_unread &&   \
	 receives_over_lane && (!has_caught_up || !leg_unread))
#define died_resending (M.is_hung_up && !lossy && !heard(RESENT))

inline step_rx_skip()
{
	if
	:: !has_caught_up && leg_unread -> leg_skip(); M.next_on_leg++
	:: died_resending && leg_unread -> leg_skip_all()
	:: died_resending && !leg_was_read_unseen -> M.rx = RX_LANE; lose_peer()
	:: (holds_only_copy || is_ahead_of_leg) && !leg_was_read_unseen -> moved = false
	:: !has_caught_up && !M.is_hung_up -> moved = false
	:: else ->
		M.cut = (died_resending || (!has_caught_up && lossy)) && !is_closed_everywhere;
		return_to_leg();
		end_rx()
	fi
}

inline step_rx_last()
{
	if
	:: leg_unread -> leg_skip_all(); assert(peer_resends)
	:: lane_unread -> moved = false
	:: else -> end_rx()
	fi
}

inline step_rx()
{
	if
	:: M.rx == RX_TCP -> step_rx_tcp()
	:: M.rx == RX_READY -> step_rx_ready()
	:: M.rx == RX_LANE && M.course == COURSE_PEER_GONE -> step_rx_last()
	:: M.rx == RX_LANE ->
		step_rx_report();
		if
		:: !moved && M.course == COURSE_LEFT -> moved = true; step_rx_left()
		:: else
		fi
	:: M.rx == RX_SKIP -> step_rx_skip()
	:: else -> moved = false
	fi
}

/* machine.c */

/* To see the delivery sooner than the news is the same as an acknowledgement that comes later. */
inline look_at_lane()
{
	holds = !M.is_delivered && !LANE.awaits_delivery;
	M.is_delivered = M.is_delivered || holds;
	M.reached_is_delivered = M.reached_is_delivered || (holds && has_told(REACHED));
	M.news = (holds && fault == NEWS_BEFORE_DELIVERY -> M.news : machines_news);
	M.consumed_at_break = (LANE.broken && !M.is_broken -> LANE.consumed : M.consumed_at_break);
	M.is_broken = LANE.broken
}

inline check_invariants()
{
	assert((M.tx >= TX_RESEND) == (M.course >= COURSE_LEFT));
	assert(M.rx < RX_SKIP || M.course >= COURSE_LEFT);
	assert(M.tx != TX_LANE || heard(READY));
	assert(M.rx != RX_LANE || heard(SWITCH));
	assert(!M.leads || has_told(LEAVE));
	assert(!M.sent_fin || M.tx == TX_DONE);
	assert(M.surely_reported <= M.reported)
}

inline machine_start()
{
	M.tx_start = LANE.sent;
	M.rx_start = LANE.consumed
}

#define may_stop_lingering (lingers && M.sent_fin && !leg_unacknowledged)

inline machine_stop_lingering()
{
	M.rx = RX_DONE
}

#define has_resent                                                                                 \
	(M.tx == TX_DONE &&                                                                        \
	 (!has_told(RESEND) || M.is_delivered || M.is_broken || fault == RESEND_DROPPED))
#define machine_is_released                                                                        \
	(has_resent && !(holds_only_copy && has_peer_left) &&                                      \
	 (M.rx == RX_SKIP -> has_caught_up                                                         \
			   : M.rx == RX_DONE || is_owed_the_rest ||                                \
				     (M.rx == RX_READY && M.course == COURSE_LEFT && has_peer_left)))
#define machine_is_orphaned (M.course == COURSE_PEER_GONE && M.rx != RX_DONE)
#define machine_may_wait_in_vain                                                                   \
	(R.hands_over && M.is_broken && M.course == COURSE_LEFT && M.rx == RX_LANE &&              \
	 (has_told(LEAVE) || heard(LEAVE) || !M.reached_is_delivered))
#define has_heard_of_fin                                                                           \
	(heard(END) && has_told(REACHED) && M.course != COURSE_PEER_GONE && !has_left_lane)
#define machine_lacks_only_fin                                                                     \
	(has_heard_of_fin && R.fin_is_late &&                                                      \
	 (M.rx == RX_DONE -> LEG.received + leg_unread - M.resume_offset : 0) >= lane_unread)
#define ends_reading (R.shut_read || machine_lacks_only_fin)
#define machine_awaits_fin (has_heard_of_fin && !ends_reading && !R.hands_over && !M.is_hung_up)
#define machine_is_finished                                                                        \
	(has_resent && !machine_awaits_fin &&                                                      \
	 (M.rx == RX_DONE -> !R.shut_read || has_left_lane || !machine_awaits_return ||            \
				     fault == EARLY_SHUT_READ                                      \
			   : (M.course == COURSE_PEER_GONE -> R.closed : must_abort)))

inline machine_stop()
{
	LEG.aborts = must_abort;
	LEG.shut_read = ends_reading && !is_closed_everywhere &&
			(!machine_awaits_return || fault == EARLY_SHUT_READ)
}

#define machine_needs_probes(m)                                                                    \
	(fault != NO_PROBES &&                                                                     \
	 (m.course != COURSE_RUNNING                                                               \
		  -> m.course != COURSE_PEER_GONE && m.rx != RX_DONE                               \
		  : m.tx != TX_TCP && (m.rx != RX_LANE || !has(m.news, REACHED))))

/* age.c. Time is left out: bytes may be found stale at any moment, and are in the end. */

#define has_stale_input (lane_unread && fault != READER_IGNORES_AGE)
#define has_stale_output (!lossy && keeps_bytes && fault != WRITER_IGNORES_AGE)
#define has_stale_bytes (machine_is_running && !R.leave && (has_stale_input || has_stale_output))

#include "lane_job.pml"
#include "program.pml"
