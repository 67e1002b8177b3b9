import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Rejects topics that set segment.bytes, as some managed clusters do. */
public class RestrictiveTopicPolicy implements CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        if (!request.topic().startsWith("__") && request.configs().containsKey("segment.bytes")) {
            throw new PolicyViolationException("segment.bytes is read-only");
        }
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
